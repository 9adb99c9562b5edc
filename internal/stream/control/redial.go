package control

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
	"github.com/nats-io/nats.go"
)

// A redialer replaces a connection that nats.go has closed although it was set to reconnect for ever. nats.go does that after
// any server error that it does not recognise.
type redialer struct {
	conn    atomic.Pointer[nats.Conn]
	ctx     context.Context
	running sync.WaitGroup

	mu        sync.Mutex
	dialing   bool
	listeners []func(*nats.Conn) (*nats.Subscription, error)
}

// Redialling returns a Stream that opens its own connection if Conn is closed by such an error. The new connection has the same
// options and listeners. Listeners must stay active until stop, which closes the new connection.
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

func (r *redialer) addListener(subscribe func(*nats.Conn) (*nats.Subscription, error)) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.listeners = append(r.listeners, subscribe)
	}
}

// start begins to replace a closed connection. It returns false if the connection was not set to reconnect for ever.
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
	nc, err := backoff.Retry(r.ctx, options.Connect, backoff.WithBackOff(backoff.NewConstantBackOff(time.Second)), backoff.WithMaxElapsedTime(0))
	if err != nil {
		return // stopped
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, subscribe := range r.listeners {
		_, _ = subscribe(nc) // it fails only if nc has been closed too, which Fault will detect
	}
	r.conn.Store(nc)
	r.dialing = false
}
