// Package pace spaces events evenly.
package pace

import (
	"context"
	"sync"
	"time"
)

// A Pacer hands out turns at a fixed rate. A nil Pacer never waits. It is safe for concurrent use.
type Pacer struct {
	mu     sync.Mutex
	period float64 // in nanoseconds
	start  time.Time
	turns  float64
	coarse *time.Timer
	fine   alarm
}

// longestAlarm bounds the part of a wait that a context cannot end.
const longestAlarm = 50 * time.Millisecond

// New returns a pacer whose first turn is its first Wait.
func New(perSecond float64) *Pacer { return &Pacer{period: float64(time.Second) / perSecond} }

// Wait sleeps until the next turn, and returns when that was due. After a turn that comes more than
// a second late, the count starts again.
func (p *Pacer) Wait(ctx context.Context) (time.Time, error) {
	if p == nil {
		return time.Time{}, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	due := p.start.Add(time.Duration(p.turns * p.period))
	if p.start.IsZero() || now.Sub(due) > time.Second {
		p.start, p.turns, due = now, 0, now
	}
	p.turns++
	wait := due.Sub(now)
	if wait > longestAlarm {
		if p.coarse == nil {
			p.coarse = time.NewTimer(0)
		}
		p.coarse.Reset(wait - longestAlarm/2)
		select {
		case <-p.coarse.C:
		case <-ctx.Done():
			return due, ctx.Err()
		}
		wait = time.Until(due)
	}
	if wait > 0 {
		p.fine.sleep(wait)
	}
	return due, nil
}

// Close frees the pacer's timer.
func (p *Pacer) Close() {
	if p != nil {
		p.fine.close()
	}
}
