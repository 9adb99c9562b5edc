package link

import "context"

// A Wakeup wakes one waiting goroutine. Make it with a capacity of 1, so that it remembers one signal while nobody waits.
type Wakeup chan struct{}

// Signal wakes the waiter. It never blocks.
func (w Wakeup) Signal() {
	select {
	case w <- struct{}{}:
	default:
	}
}

// Wait waits for a signal. It fails if the caller's context or the connection's context ends first.
func (w Wakeup) Wait(ctx, conn context.Context) error {
	select {
	case <-w:
		return nil
	case <-conn.Done():
		return context.Cause(conn)
	case <-ctx.Done():
		return ctx.Err()
	}
}
