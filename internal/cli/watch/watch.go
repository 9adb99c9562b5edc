// Package watch implements `penstock watch`. It polls the status of streams (watch.go), serves it to a web page (http.go,
// page/), and draws previews of frames (preview.go, render.go). An "end" is a producer or a consumer.
package watch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/attribute"
	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/observe/metrics"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

const (
	pollInterval  = time.Second
	statusTimeout = 800 * time.Millisecond
	maxStreams    = 1000
	// An end that stops answering is shown as gone after goneAfter, and removed after forgetAfter.
	goneAfter   = 3 * time.Second
	forgetAfter = 2 * time.Minute
	maxGone     = 4 // gone ends that are shown for one stream
	// historyOverlap is the seconds of history in a normal poll. They must overlap the history that is already known.
	historyOverlap = 5
)

// Config says what to watch.
type Config struct {
	Streams    []string // if empty, all streams are discovered
	Traces     string   // a trace's URL, with {id} in place of its id; or empty
	Histograms bool     // also fetch latency histograms
	Log        *slog.Logger
}

// A Watcher asks the streams' ends for their status every second, and serves the page.
type Watcher struct {
	Config
	nc      *nats.Conn
	ctx     context.Context
	stop    func()
	workers sync.WaitGroup

	mu       sync.Mutex
	streams  map[string]*watchedStream
	previews map[string]*preview
	problem  string
}

type watchedStream struct {
	ends      map[control.ID]*watchedEnd
	announced time.Time
}

// A watchedEnd is an end's newest status. It is replaced, never modified, so a copy can be read without the lock.
type watchedEnd struct {
	status.End
	lastHeard time.Time
}

// Start starts polling.
func Start(nc *nats.Conn, c Config) (*Watcher, error) {
	ctx, cancel := context.WithCancel(context.Background())
	w := &Watcher{Config: c, nc: nc, ctx: ctx, stop: cancel, streams: map[string]*watchedStream{}, previews: map[string]*preview{}}
	for _, name := range c.Streams {
		w.addStream(name)
	}
	if len(c.Streams) == 0 {
		stop, err := status.Discover(nc, w.addStream)
		if err != nil {
			cancel()
			return nil, err
		}
		context.AfterFunc(ctx, stop)
	}
	w.workers.Go(func() {
		ticker := time.NewTicker(pollInterval)
		defer ticker.Stop()
		for ctx.Err() == nil {
			w.poll()
			select {
			case <-ticker.C:
			case <-ctx.Done():
			}
		}
	})
	return w, nil
}

// Close stops polling, and ends all previews.
func (w *Watcher) Close() {
	w.mu.Lock() // so that no preview starts after it
	w.stop()
	w.mu.Unlock()
	w.workers.Wait()
}

func (w *Watcher) addStream(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.streams[name] == nil && len(w.streams) < maxStreams {
		w.streams[name] = &watchedStream{ends: map[control.ID]*watchedEnd{}}
	}
	if s := w.streams[name]; s != nil {
		s.announced = time.Now()
	}
}

func (w *Watcher) poll() {
	w.mu.Lock()
	names := slices.Collect(maps.Keys(w.streams))
	w.mu.Unlock()
	problem := "NATS is unreachable, so these figures are out of date. Frames keep flowing without it."
	if w.nc.IsConnected() {
		var group errgroup.Group
		group.SetLimit(64)
		for _, name := range names {
			group.Go(func() error { return w.ask(name) })
		}
		problem = ""
		if err := group.Wait(); err != nil {
			problem = err.Error()
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.problem = problem
}

func (w *Watcher) ask(name string) error {
	for _, history := range []int{historyOverlap, status.MaxHistory} {
		ends, err := status.Ask(w.ctx, control.Stream{Conn: w.nc, Name: name}, status.Query{History: history, Histograms: w.Histograms}, statusTimeout)
		if unreadable, ok := errors.AsType[status.Unreadable](err); ok {
			err = fmt.Errorf("%s: %w", name, unreadable) // the other ends are still shown
		} else if err != nil {
			return err
		}
		if w.merge(name, ends, history) {
			return err
		}
	}
	return nil
}

// merge stores a stream's answers, and removes ends that have been silent for too long. It returns false if an answer would
// leave a gap in an end's history; the caller then requests the full history.
func (w *Watcher) merge(name string, answers []status.End, asked int) (complete bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, now := w.streams[name], time.Now()
	complete = true
	for _, e := range answers {
		if len(e.History) >= asked && asked < status.MaxHistory {
			var past []status.Point
			if known := s.ends[e.ID]; known != nil {
				past = known.History
			}
			i := slices.IndexFunc(past, func(p status.Point) bool { return p.Second == e.History[0].Second })
			if i < 0 {
				complete = false
				continue
			}
			e.History = slices.Concat(past[:i], e.History)
		}
		e.History = e.History[max(len(e.History)-status.MaxHistory, 0):]
		s.ends[e.ID] = &watchedEnd{e, now}
	}

	gone := 0
	for _, e := range slices.SortedFunc(maps.Values(s.ends), func(a, b *watchedEnd) int { return b.lastHeard.Compare(a.lastHeard) }) {
		if silence := now.Sub(e.lastHeard); silence > goneAfter {
			if gone++; gone > maxGone || silence > forgetAfter {
				delete(s.ends, e.ID)
			}
		}
	}
	if len(s.ends) == 0 && len(w.Streams) == 0 && now.Sub(s.announced) > 2*status.AnnouncedWithin {
		delete(w.streams, name)
		return true
	}
	return complete
}

// AddMetrics adds the metrics of each end that is still answering, and of its stages.
func (w *Watcher) AddMetrics(to metrics.Snapshot) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.streams {
		for _, e := range s.ends {
			if time.Since(e.lastHeard) <= goneAfter {
				labels := append(status.Labels(&e.End), attribute.Int("pid", e.Process.PID)).With("end", fmt.Sprintf("%016x", uint64(e.ID)))
				status.AddMetrics(to, &e.End, labels)
				status.AddStageMetrics(to, &e.End, labels)
			}
		}
	}
}
