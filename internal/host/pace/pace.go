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
	lead   time.Duration // how much too early the alarm is set
}

// longestAlarm bounds the part of a wait that a context cannot end.
const longestAlarm = 50 * time.Millisecond

// New returns a pacer whose first turn is its first Wait.
func New(perSecond float64) *Pacer {
	p := new(Pacer)
	p.SetRate(perSecond)
	return p
}

// SetRate changes the rate after the next turn. At a rate of 0, Wait returns the zero Time at once.
func (p *Pacer) SetRate(perSecond float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.start, p.turns, p.period = p.start.Add(time.Duration(p.turns*p.period)), 0, 0
	if perSecond > 0 {
		p.period = float64(time.Second) / perSecond
	}
}

// Wait sleeps until the next turn, and returns when that was due. After a turn that comes more than
// a second late, the count starts again.
func (p *Pacer) Wait(ctx context.Context) (time.Time, error) {
	if p == nil {
		return time.Time{}, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.period == 0 {
		return time.Time{}, nil
	}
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
		p.sleep(due, wait)
	}
	return due, nil
}

// sleep makes up for the time that waking takes, which on an idle core can exceed a frame's whole
// way. The lead settles where two wakings in three are early, and those spin for the little that is left.
func (p *Pacer) sleep(due time.Time, wait time.Duration) {
	const step, longestLead = 2 * time.Microsecond, 150 * time.Microsecond
	p.fine.sleep(max(wait-p.lead, 1))
	if time.Until(due) <= 0 {
		p.lead = min(p.lead+2*step, longestLead)
		return
	}
	p.lead = max(p.lead-step, 0)
	for i := 0; i < 1<<14 && time.Until(due) > 0; { // counted, as a test's clock may stand still
		i++
	}
}

// Close frees the pacer's timer.
func (p *Pacer) Close() {
	if p != nil {
		p.fine.close()
	}
}
