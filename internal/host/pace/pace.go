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
	coarse *time.Timer
	fine   *alarm        // nil while the pacer is not one of the precise ones

	deep, light lead // see sleep
}

// longestAlarm limits the last part of a wait, which a context cannot cancel.
const longestAlarm = 50 * time.Millisecond

// precise holds a token for each pacer that has an alarm of its own, which costs a file and some spinning. The other
// pacers of a process share the runtime's timers, which may be a millisecond late.
var precise = make(chan struct{}, 4)

// New returns a pacer whose first tick is at its first Wait.
func New(perSecond float64) *Pacer {
	p := &Pacer{deep: lead{150 * time.Microsecond, 300 * time.Microsecond}, light: lead{10 * time.Microsecond, 60 * time.Microsecond}}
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

// lightSleep is the longest sleep from which a core is taken to wake quickly.
const lightSleep = 400 * time.Microsecond

// sleep sets the alarm early, because waking an idle core can take longer than delivering a frame. A core wakes from a long
// sleep after 30 to 150 µs, and from a short one after about 10. So a long sleep is followed by a short one, which leaves
// little time to spin through.
func (p *Pacer) sleep(due time.Time, wait time.Duration) {
	first := wait <= lightSleep
	if !first {
		wait = p.deep.sleep(p.fine, due, wait)
	}
	if first || wait > 2*p.light.early { // it always sleeps once, so that the goroutines which it has woken can run
		p.light.sleep(p.fine, due, wait)
	}
	for i := 0; i < 1<<14 && time.Until(due) > 0; { // bounded, as a test's clock may be frozen
		i++
	}
}

// A lead is how early an alarm is set. It rises quickly and falls slowly, so that most wake-ups are in time.
type lead struct{ early, most time.Duration }

// sleep returns the time that is left.
func (l *lead) sleep(a *alarm, due time.Time, wait time.Duration) time.Duration {
	a.sleep(max(wait-l.early, 1))
	left := time.Until(due)
	l.note(left)
	return left
}

func (l *lead) note(left time.Duration) {
	if left < 0 {
		l.early = min(l.early+min(-left, l.early/4+time.Microsecond), l.most)
	} else {
		l.early -= l.early / 128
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
