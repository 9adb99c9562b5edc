package rtsp

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bluenviron/gortsplib/v5/pkg/base"
	"github.com/cenkalti/backoff/v7"
)

const (
	firstRetry = 200 * time.Millisecond
	lastRetry  = 1800 * time.Millisecond // from the start of one attempt to the next, with room for a late timer
	teardown   = 50 * time.Millisecond   // for a session to end before the next begins, as a camera allows only a few
	headStart  = 250 * time.Millisecond  // for a paused session, after a fresh one's first picture
	relogging  = 10 * time.Second        // the least time between the log's reports of two outages
)

// patience is how long a session is kept that has not failed, but gives no pictures. Its first takes two to be sure of.
func (c *config) patience() time.Duration { return 7*time.Second + 2*c.silence }

// A supervisor keeps a camera connected.
//
// A dead connection looks just like a slow camera, or a server that waits for a key frame. So when no pictures come, it
// keeps the oldest session for a while, and tries fresh ones beside it, one at a time. The first to give a picture stays.
// But when a pause ends, both get pictures, and only the older continues the stream. So that one has a head start.
type supervisor struct {
	config      *config
	url         *base.URL
	log         *slog.Logger
	queue       queue
	changed     chan struct{} // a session has ended, or there is something to log
	running     sync.WaitGroup
	packetsLost atomic.Uint64

	mu       sync.Mutex    // the network's goroutines take it, so it is never held while logging
	sessions []*session    // at most two, the older first
	attempt  time.Time     // the start of the newest
	delay    time.Duration // until the next
	delays   backoff.ExponentialBackOff
	report   Report
	logged   map[string]bool // by kind of failure
	loggedAt time.Time       // of the last failure that was
	silent   bool            // no failure has been logged since the camera was last said to be streaming
	notes    []note          // for run to log
}

// A note is a line for the log.
type note struct {
	level   slog.Level
	message string
	args    []any
}

// run returns when ctx has ended, and the sessions with it.
func (v *supervisor) run(ctx context.Context) {
	defer v.running.Wait()
	for timer := time.NewTimer(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-v.changed:
		}
		v.mu.Lock()
		timer.Reset(v.retry(ctx))
		notes := v.notes
		v.notes = nil
		v.mu.Unlock()
		for _, n := range notes {
			v.log.Log(ctx, n.level, n.message, n.args...)
		}
	}
}

func (v *supervisor) wake() {
	select {
	case v.changed <- struct{}{}:
	default:
	}
}

// retry starts a session if one is due, and returns how long it is until the next may be. It needs the lock.
func (v *supervisor) retry(ctx context.Context) time.Duration {
	if len(v.sessions) > 1 && len(v.sessions[1].held) > 0 {
		fresh := v.sessions[1]
		if wait := time.Until(fresh.held[0].arrived.Add(headStart)); wait > 0 {
			return wait
		}
		v.passOn(fresh)
	}
	due := v.attempt.Add(v.delay)
	if len(v.sessions) > 0 {
		due = latest(v.attempt.Add(lastRetry), v.sessions[0].quietSince().Add(v.config.silence))
	}
	if wait := time.Until(due); wait > 0 {
		return wait
	}
	if len(v.sessions) > 0 {
		if oldest := v.sessions[0]; time.Since(oldest.quietSince()) >= v.config.patience() {
			v.end(oldest, oldest.overdue())
			return teardown
		} else if len(v.sessions) > 1 {
			v.end(v.sessions[1], oldest.overdue()) // the second may only be waiting for its turn
			return teardown
		}
	}
	ctx, stop := context.WithCancel(ctx)
	s := &session{config: v.config, supervisor: v, began: time.Now(), stop: stop}
	v.sessions, v.attempt, v.delay = append(v.sessions, s), s.began, v.delays.NextBackOff()
	v.running.Go(func() {
		if f := s.play(ctx, v.url); ctx.Err() == nil {
			v.failed(s, f)
		}
	})
	return lastRetry
}

// failed ends a session that has failed by itself.
func (v *supervisor) failed(s *session, f *failure) {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch i := slices.Index(v.sessions, s); { // the camera may allow only one session
	case i == 1 && !v.sessions[0].lastPicture.IsZero():
		v.end(v.sessions[0], v.sessions[0].overdue())
		f = nil
	case i == 1 && v.sessions[0].step.Load() == playing:
		f = v.sessions[0].overdue()
	case i == 0 && len(v.sessions) > 1 && s.step.Load() == playing:
		f = failf("replaced", "the camera sent no pictures, and closed the connection when a second was tried: if it is slow to start, or meant to pause, raise --rtsp-silence (rtsp.Silence)")
	}
	v.end(s, f)
	if len(v.sessions) == 1 {
		v.passOn(v.sessions[0]) // it has no other to wait for
	}
	v.wake()
}

// end stops a session, unless it has been stopped. f is nil if there is nothing to report. It needs the lock.
func (v *supervisor) end(s *session, f *failure) {
	i := slices.Index(v.sessions, s)
	if i < 0 {
		return
	}
	s.stop()
	for _, u := range s.held {
		u.release()
	}
	if s.held, v.sessions = nil, slices.Delete(v.sessions, i, i+1); f == nil {
		return
	}
	if v.report.State == Streaming && time.Since(v.loggedAt) > relogging {
		clear(v.logged)
	}
	v.report.State, v.report.Error = Retrying, f.text
	v.report.Failures++
	if !v.logged[f.kind] {
		v.logged[f.kind], v.loggedAt, v.silent = true, time.Now(), false
		v.notes = append(v.notes, note{slog.LevelWarn, "no pictures from the camera: trying again until there are", []any{"error", f.text, "failures", v.report.Failures}})
	}
}

// receive takes over a unit from a session's assembler. It never waits.
func (v *supervisor) receive(s *session, u *unit) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !slices.Contains(v.sessions, s) {
		u.release()
		return
	}
	u.from, s.held, s.heldBytes = s, append(s.held, u), s.heldBytes+cap(u.data)
	switch older := v.sessions[0]; {
	case older == s || older.lastPicture.IsZero() || s.heldBytes > queueBytes/4 || len(s.held) >= queueUnits/2:
		v.passOn(s)
	case len(s.held) > 1:
	case u.picture || u.damaged:
		v.wake() // to time the head start
	default:
		v.passOn(s) // parameter sets alone do not make it the only session
	}
}

// passOn queues the units that a session holds. It needs the lock.
func (v *supervisor) passOn(s *session) {
	for _, u := range s.held {
		if u.picture || u.damaged {
			v.streaming(s)
			s.lastPicture = u.arrived
		}
		v.queue.put(u)
	}
	s.held, s.heldBytes = s.held[:0], 0
}

// streaming makes a session the only one. It needs the lock.
func (v *supervisor) streaming(s *session) {
	if len(v.sessions) > 1 {
		other, f := v.sessions[1-slices.Index(v.sessions, s)], (*failure)(nil)
		if !other.lastPicture.IsZero() {
			f = other.overdue()
		}
		v.end(other, f)
	}
	if s.lastPicture.IsZero() {
		v.report.Connections++
	}
	if v.report.State == Streaming {
		return
	}
	changed := v.report.Codec != string(s.track.codec)
	v.report.State, v.report.Error, v.report.Codec, v.report.Transport = Streaming, "", string(s.track.codec), s.transport()
	v.delays.Reset()
	v.delay = v.delays.NextBackOff()
	if !v.silent || changed {
		v.silent = true
		v.notes = append(v.notes, note{slog.LevelInfo, "the camera is streaming", []any{"codec", v.report.Codec, "transport", v.report.Transport}})
	}
	v.wake()
}
