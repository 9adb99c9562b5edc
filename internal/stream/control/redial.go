package control

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

// A redialer replaces a connection that is meant to reconnect for ever, but that nats.go has closed. It does that
// after any error from the server that it does not know, whatever its options say.
type redialer struct {
	conn    atomic.Pointer[nats.Conn]
	ctx     context.Context
	running sync.WaitGroup

	mu        sync.Mutex
	dialing   bool
	listeners []func(*nats.Conn) (*nats.Subscription, error)
}

// Redialling returns a Stream that makes a connection of its own if the server closes Conn, with the same options
// and listeners. Its listeners must last until stop, which closes that connection.
func (s Stream) Redialling() (_ Stream, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	r := &redialer{ctx: ctx}
	r.conn.Store(s.Conn)
	s.redial = r
	return s, func() {
		r.mu.Lock()
		cancel()
		r.mu.Unlock()
		r.running.Wait()
		if nc := r.conn.Load(); nc != s.Conn {
			nc.Close()
		}
	}
}

func (s Stream) conn() *nats.Conn {
	if s.redial == nil {
		return s.Conn
	}
	return s.redial.conn.Load()
}

func (r *redialer) keep(subscribe func(*nats.Conn) (*nats.Subscription, error)) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.listeners = append(r.listeners, subscribe)
	}
}

// start reports whether a closed connection will be replaced.
func (r *redialer) start(closed *nats.Conn) bool {
	if r == nil || !closed.Opts.AllowReconnect || closed.Opts.MaxReconnect >= 0 {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() == nil && r.conn.Load() == closed && !r.dialing {
		r.dialing = true
		r.running.Go(func() { r.dial(closed.Opts) })
	}
	return true
}

func (r *redialer) dial(options nats.Options) {
	for {
		if nc, err := options.Connect(); err == nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			for _, subscribe := range r.listeners {
				_, _ = subscribe(nc) // it fails only if this one has been closed too, which Fault will find
			}
			r.conn.Store(nc)
			r.dialing = false
			return
		}
		select {
		case <-time.After(time.Second):
		case <-r.ctx.Done():
			return
		}
	}
}
