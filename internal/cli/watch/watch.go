// Package watch is the page behind `penstock watch`, and what keeps it up to date.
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
	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

const (
	pollEvery  = time.Second
	patience   = 800 * time.Millisecond
	maxStreams = 1000
	// An end that stops answering stays as it was for missedFor, and is then shown as gone for goneFor.
	missedFor = 3 * time.Second
	goneFor   = 2 * time.Minute
	maxGone   = 4 // in one stream
	// overlap is the history that is asked for of ends whose past is known.
	overlap = 5
)

// Config says what to watch.
type Config struct {
	// Streams lists the streams. With none, all are found.
	Streams []string
	// Traces is the URL of a trace, with {id} for its id, or empty.
	Traces string
	// Histograms has the ends asked for theirs.
	Histograms bool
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
	ends      map[control.ID]*end
	announced time.Time
}

// An end's fields are replaced, never changed, so that a copy of it needs no lock.
type end struct {
	status.End
	heard time.Time
}

// Start starts to watch.
func Start(nc *nats.Conn, c Config) (*Watcher, error) {
	ctx, cancel := context.WithCancel(context.Background())
	w := &Watcher{Config: c, nc: nc, ctx: ctx, stop: cancel, streams: map[string]*watchedStream{}, previews: map[string]*preview{}}
	for _, name := range c.Streams {
		w.found(name)
	}
	if len(c.Streams) == 0 {
		stop, err := status.Discover(nc, w.found)
		if err != nil {
			cancel()
			return nil, err
		}
		context.AfterFunc(ctx, stop)
	}
	w.workers.Go(func() {
		ticker := time.NewTicker(pollEvery)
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

// Close leaves the streams that are being previewed.
func (w *Watcher) Close() {
	w.mu.Lock() // so that no preview starts after it
	w.stop()
	w.mu.Unlock()
	w.workers.Wait()
}

func (w *Watcher) found(name string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.streams[name] == nil && len(w.streams) < maxStreams {
		w.streams[name] = &watchedStream{ends: map[control.ID]*end{}}
	}
	if s := w.streams[name]; s != nil {
		s.announced = time.Now()
	}
}

func (w *Watcher) poll() {
	w.mu.Lock()
	names := slices.Collect(maps.Keys(w.streams))
	w.mu.Unlock()
	problem := "NATS is away, so these figures are old. Frames keep flowing without it."
	if w.nc.IsConnected() {
		var group errgroup.Group
		group.SetLimit(64)
		for _, name := range names {
			group.Go(func() error { return w.ask(name) })
		}
		if err := group.Wait(); err != nil {
			problem = err.Error()
		} else {
			problem = ""
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.problem = problem
}

func (w *Watcher) ask(name string) error {
	for _, history := range []int{overlap, status.MaxHistory} {
		ends, err := status.Ask(w.ctx, control.Stream{Conn: w.nc, Name: name}, status.Query{History: history, Histograms: w.Histograms}, patience)
		if unreadable, ok := errors.AsType[status.Unreadable](err); ok {
			err = fmt.Errorf("%s: %w", name, unreadable) // and the other ends are still shown
		} else if err != nil {
			return err
		}
		if w.merge(name, ends, history) {
			return err
		}
	}
	return nil
}

// merge takes a stream's answers in, and reports whether it has every end's history without a gap.
func (w *Watcher) merge(name string, answers []status.End, asked int) (whole bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, now := w.streams[name], time.Now()
	whole = true
	for _, e := range answers {
		if len(e.History) >= asked && asked < status.MaxHistory {
			var past []status.Point
			if known := s.ends[e.ID]; known != nil {
				past = known.History
			}
			i := slices.IndexFunc(past, func(p status.Point) bool { return p.Second == e.History[0].Second })
			if i < 0 {
				whole = false
				continue
			}
			e.History = slices.Concat(past[:i], e.History)
		}
		e.History = e.History[max(len(e.History)-status.MaxHistory, 0):]
		s.ends[e.ID] = &end{e, now}
	}

	gone := 0
	for _, e := range slices.SortedFunc(maps.Values(s.ends), func(a, b *end) int { return b.heard.Compare(a.heard) }) {
		if silence := now.Sub(e.heard); silence > missedFor {
			if gone++; gone > maxGone || silence > goneFor {
				delete(s.ends, e.ID)
			}
		}
	}
	if len(s.ends) == 0 && len(w.Streams) == 0 && now.Sub(s.announced) > 2*status.AnnouncedWithin {
		delete(w.streams, name)
		return true
	}
	return whole
}

// Ends returns the newest answers of the ends that are there.
func (w *Watcher) Ends() (ends []status.End) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.streams {
		for _, e := range s.ends {
			if time.Since(e.heard) <= missedFor {
				ends = append(ends, e.End)
			}
		}
	}
	return ends
}
