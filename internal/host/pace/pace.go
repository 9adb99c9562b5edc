// Package pace runs a loop at a fixed rate, with microsecond precision.
package pace

import (
	"context"
	"sync"
	"time"
)

// A Pacer ticks at a fixed rate, and each Wait takes one tick. A nil Pacer never waits. It is safe for concurrent use.
type Pacer struct {
	mu     sync.Mutex
	period float64 // in nanoseconds
	start  time.Time
	ticks  float64
	phase  float64 // see Stagger; 0 for none
	busy   bool    // see BusyWait
	coarse *time.Timer
	fine   sleeper       // nil while the pacer is not one of the precise ones
	lead   time.Duration // how early the alarm is set, to offset wake-up latency
	woken  bool          // by the alarm, at least once
}

// A sleeper is an alarm, or a test's model of one.
type sleeper interface {
	sleep(time.Duration)
	close()
}

// longestAlarm limits the last part of a wait, which a context cannot cancel.
const longestAlarm = 50 * time.Millisecond

// precise holds a token for each pacer that has an alarm of its own, which costs a file and some spinning. The other
// pacers of a process share the runtime's timers, which may be a millisecond late.
var precise = make(chan struct{}, 4)

// New returns a pacer whose first tick is at its first Wait.
func New(perSecond float64) *Pacer {
	p := new(Pacer)
	p.SetRate(perSecond)
	return p
}

// SetRate changes the rate after the next tick. At a rate of 0, Wait returns the zero Time at once.
func (p *Pacer) SetRate(perSecond float64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.start, p.ticks, p.period = p.start.Add(time.Duration(p.ticks*p.period)), 0, 0
	if perSecond > 0 {
		p.period = float64(time.Second) / perSecond
	}
}

// Rate returns the ticks in a second, or 0 if the pacer never waits.
func (p *Pacer) Rate() float64 {
	if p == nil {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.period == 0 {
		return 0
	}
	return float64(time.Second) / p.period
}

// Wait sleeps until the next tick, and returns the time at which it was due. If the caller is more than
// a second late, the schedule restarts from now.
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
	due := p.start.Add(time.Duration(p.ticks * p.period))
	if p.start.IsZero() || now.Sub(due) > time.Second {
		due = now.Add(p.untilPhase(now))
		p.start, p.ticks = due, 0
	}
	p.ticks++
	wait := due.Sub(now)
	if wait <= 0 {
		return due, nil
	}
	if p.busy && spin(ctx, due) {
		return due, ctx.Err()
	}
	if !p.takeAlarm() {
		return due, p.sleepCoarsely(ctx, wait)
	}
	if wait > longestAlarm {
		if err := p.sleepCoarsely(ctx, wait-longestAlarm/2); err != nil {
			return due, err
		}
		wait = time.Until(due)
	}
	if wait > 0 {
		p.sleep(due, wait)
	}
	return due, nil
}

// takeAlarm reports whether the pacer has an alarm, or has just got one.
func (p *Pacer) takeAlarm() bool {
	if p.fine == nil {
		select {
		case precise <- struct{}{}:
			p.fine = new(alarm)
		default:
		}
	}
	return p.fine != nil
}

func (p *Pacer) sleepCoarsely(ctx context.Context, d time.Duration) error {
	if p.coarse == nil {
		p.coarse = time.NewTimer(d)
	}
	p.coarse.Reset(d)
	select {
	case <-p.coarse.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sleep sets the alarm early, because waking an idle core can take longer than delivering a frame. The lead starts as the first
// wake-up's lateness, and adapts until two wake-ups in three are early. An early one spins until the tick is due.
//
// Spinning for longer, or waking once before, would put more ticks on time, but costs more CPU than the rest of a frame's path.
func (p *Pacer) sleep(due time.Time, wait time.Duration) {
	const step, longestLead = 2 * time.Microsecond, 150 * time.Microsecond
	p.fine.sleep(max(wait-p.lead, 1))
	late := time.Since(due)
	switch {
	case late < 0:
		p.lead = max(p.lead-step, 0)
	case p.woken:
		p.lead = min(p.lead+2*step, longestLead)
	default:
		p.lead = min(late, longestLead)
	}
	p.woken = true
	for i := 0; i < 1<<14 && time.Until(due) > 0; { // bounded, as a test's clock may be frozen
		i++
	}
}

// Close frees the pacer's timer. No Wait may be in progress.
func (p *Pacer) Close() {
	if p != nil && p.fine != nil {
		p.fine.close()
		p.fine = nil
		<-precise
	}
}
