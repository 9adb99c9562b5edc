package flow

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The simulation runs the real Producer, Consumer and Session under models of the code that drives them. Its clock, network and
// faults all follow from one seed. docs/internals/testing.md describes it.

var (
	seedCount = flag.Uint64("seeds", 0, "how many schedules to simulate (default 10000; 500 with -short or -race)")
	oneSeed   = flag.Uint64("seed", 0, "replay this schedule alone, and log each step")
)

const (
	ms        = time.Millisecond
	simGrace  = 2 * time.Second
	simFrames = 48 // at most, and no more than the bits in a ledger
	// endTimeout is how long a stream may take to end once the faults have stopped.
	endTimeout = 20 * simGrace
)

func TestSimulation(t *testing.T) {
	first, count := uint64(1), *seedCount
	switch {
	case *oneSeed != 0:
		first, count = *oneSeed, 1
	case count == 0 && (testing.Short() || testenv.Race):
		count = 500
	case count == 0:
		count = 10000
	}
	reached, steps := map[any]int{}, 0
	for seed := first; seed < first+count; seed++ {
		w := &world{rng: rand.New(rand.NewPCG(seed, 0)), reached: reached}
		if *oneSeed != 0 {
			w.log = t
		}
		if v := w.run(); v != "" {
			t.Fatalf("seed %d, at %v: %s\nreplay: go test ./internal/flow -run Simulation -seed %d", seed, w.now, v, seed)
		}
		steps += w.steps
	}
	t.Logf("%d schedules, %d steps, reaching %v", count, steps, reached)
	if count < 10000 {
		return
	}
	// Schedules that did nothing would pass every check, so require coverage.
	for _, what := range []any{"ended", "left", "failed", "evicted", "unconfirmed", "resumed", "resumed without knowing", "sent again",
		"readmitted", "waited for the fence", "stale request", "write to a retired ring", "link broken mid-frame", "credit on the link",
		"producer restarted", "followed", "moved", "asked on the link", "fell back after stalls", "took over a backlog", "left while asking",
		"no_credit", "link_busy", "link_down", "unsent", "superseded", "source_overrun", "incomplete", "source_lost", "filtered", "abandoned",
		"awaiting_key_frame", "joined between key frames", "chain outlived its link", "finished a chain while leaving", "assigned without credit", "waited for a mover",
		"woken by a credit", "credit replaced unread",
		"borrowed", "borrower let go", "ring retired", "read from a retired ring", "hoarded",
		"handed over", "handed over in a group", "handed over within a chain",
		"paused with frames in flight", "lossy frames waited for a handover", "a trial gave way",
		transition{Dial, LinkOutage}, transition{Drain, Unanswered}, transition{Describe, Unanswered}, transition{Describe, NoProducer},
		transition{Dial, Unanswered}, transition{Dial, NoProducer}, transition{Dial, LinkUnusable}, transition{Dial, SetupExpired}, transition{Dial, TryAgain},
		transition{Ready, Unanswered}, transition{Ready, StreamEnding}, transition{Ready, WasEvicted}, transition{Receive, LinkBroken},
		stopped{}, stopped{producerLost: true}, stopped{timedOut: true}, stopped{noLink: true}} {
		if reached[what] == 0 {
			t.Errorf("no schedule reached %+v", what)
		}
	}
}

// Coverage keys for a Session: each way for an action to fail, and each way to stop.
type (
	transition struct {
		Action
		Failure
	}
	stopped struct{ producerLost, timedOut, noLink bool }
)

func (w *world) reach(what any) { w.reached[what]++ }

// A process can be frozen, which delays its events, or killed, which discards them.
type process struct {
	dead        bool
	frozenUntil time.Duration
}

type event struct {
	at    time.Duration
	owner *process // nil for the network and the faults
	do    func()
}

type world struct {
	rng     *rand.Rand
	now     time.Duration
	events  []event // latest first
	steps   int
	log     *testing.T
	reached map[any]int

	// Each seed has its own mix of faults, because all kinds at once would hide bugs that a single kind finds.
	faultsStop                   time.Duration // no fault starts after this
	faultsOver                   time.Duration // when the last fault ends
	natsFaultRate, linkFaultRate int           // percent of messages that are lost, and likewise late and repeated
	natsBack                     time.Duration // the end of an outage
	policies                     []Policy
	grouped, following           int // percent of consumers
	slowSetups                   int // percent of joins
	outages                      int // percent of consumers that start without their best path
	formatChanges                int // percent of frames that need a new ring
	sourceLoss                   int // percent of frames that follow a loss
	keyFrames                    int // percent of frames that are key frames; 0 for a plain stream
	borrowing                    int // percent of rings that are the producer's own, if the first link works
	stageDrops                   int // percent of frames that a consumer's stages filter or abandon

	producer      *simProducer
	consumers     []*simConsumer
	subscriptions []*simSubscription // by member, less one
	links         []*simLink         // by connection number, less one
}

type violation string

func (w *world) fail(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

func (w *world) logf(format string, args ...any) {
	if w.log != nil {
		w.log.Logf("%12v %s", w.now, fmt.Sprintf(format, args...))
	}
}

func (w *world) chance(percent int) bool { return percent > 0 && w.rng.IntN(100) < percent }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.rng.Int64N(int64(d))) }

func pick[T any](w *world, from ...T) T { return from[w.rng.IntN(len(from))] }

func (w *world) faulty() bool { return w.now < w.faultsStop }

func (w *world) at(at time.Duration, owner *process, do func()) {
	e := event{max(at, w.now), owner, do}
	w.events = append(w.events, e)
	i := len(w.events) - 1
	for ; i > 0 && w.events[i-1].at <= e.at; i-- {
		w.events[i] = w.events[i-1]
	}
	w.events[i] = e
}

// soon runs do after a short delay, like another goroutine.
func (w *world) soon(owner *process, do func()) { w.at(w.now+w.upTo(ms), owner, do) }

// transmit sends a message over a faulty network, and reports whether it will arrive promptly.
func (w *world) transmit(faultRate int, to *process, deliver func()) (prompt bool) {
	if !w.faulty() {
		faultRate = 0
	}
	late := func() time.Duration { return w.now + w.upTo(pick(w, 20*ms, 300*ms, 2*simGrace)) }
	if w.chance(faultRate) {
		w.at(late(), to, deliver) // a repeat
	}
	switch {
	case w.chance(faultRate):
	case w.chance(faultRate):
		w.at(late(), to, deliver)
	default:
		w.soon(to, deliver)
		return true
	}
	return false
}

func (w *world) byNATS(to *process, deliver func()) (prompt bool) {
	return w.now >= w.natsBack && w.transmit(w.natsFaultRate, to, deliver)
}

// A timer is the single timer of the code that drives a state machine.
type timer struct {
	owner *process
	fire  func()
	due   time.Duration // or never
}

// set makes the timer fire at the given time, unless it fires sooner.
func (a *timer) set(w *world, at time.Duration) {
	if at = max(at, w.now); at >= a.due {
		return
	}
	a.due = at
	w.at(at, a.owner, func() {
		if a.due == at {
			a.due = never
			a.fire()
		}
	})
}

// run plays one schedule, and returns the first violation.
func (w *world) run() (found violation) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case violation:
			found = r
		default:
			found = violation(fmt.Sprintf("panic: %v\n%s", r, debug.Stack()))
		}
	}()
	w.plan()
	for len(w.events) > 0 {
		e := w.events[len(w.events)-1]
		w.events = w.events[:len(w.events)-1]
		w.now = e.at
		switch {
		case e.owner != nil && e.owner.dead:
		case e.owner != nil && e.owner.frozenUntil > w.now:
			w.at(e.owner.frozenUntil+w.upTo(ms), e.owner, e.do)
		default:
			e.do()
			if !w.producer.dead {
				w.producer.check()
			}
		}
		if w.steps++; w.now > w.faultsStop+endTimeout || w.steps > 1e5 {
			w.fail("the stream does not end: %+v", w.producer.flow.Accounts())
		}
	}
	w.producer.checkEnd()
	return ""
}

func (w *world) plan() {
	w.faultsStop = ms + w.upTo(pick(w, 200*ms, simGrace, 3*simGrace))
	w.faultsOver = w.faultsStop
	w.natsFaultRate, w.linkFaultRate = pick(w, 0, 10, 40), pick(w, 0, 0, 10, 30)
	w.policies = pick(w, []Policy{Lossless}, []Policy{Drop, Latest}, []Policy{Lossless, Drop, Latest})
	w.grouped, w.following, w.slowSetups = pick(w, 0, 50, 100), pick(w, 0, 50), pick(w, 0, 0, 10, 70)
	w.formatChanges, w.sourceLoss, w.stageDrops = pick(w, 0, 5, 30), pick(w, 0, 0, 20), pick(w, 0, 0, 30)
	w.keyFrames, w.borrowing = pick(w, 0, 0, 0, 10, 30), pick(w, 0, 0, 50, 100)
	w.outages = pick(w, 0, 0, 80)
	w.startProducer()
	for range 1 + w.rng.IntN(3) {
		w.at(w.upTo(10*ms), nil, w.startConsumer)
	}
	faults := []func(){w.breakLink, w.breakLink, w.breakLink, w.stallLink, w.stopNATS, w.startConsumer, w.leave, w.failConsumer,
		w.freezeConsumer, w.freezeConsumer, w.killConsumer, w.freezeProducer, w.killProducer, w.startOutage}
	w.rng.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	faults = faults[:1+w.rng.IntN(len(faults))]
	for range w.rng.IntN(8) {
		w.at(w.upTo(w.faultsStop), nil, pick(w, faults...))
	}
}

// faultEnd returns the end of a fault that may or may not outlast the grace period.
func (w *world) faultEnd() time.Duration {
	end := w.now + w.upTo(pick(w, 100*ms, simGrace, 2*simGrace))
	if w.chance(20) {
		end = w.now + simGrace - Heartbeat + w.upTo(2*Heartbeat)
	}
	w.faultsOver = max(w.faultsOver, end)
	return end
}

// anyConsumer picks a random consumer, and calls do unless that one has ended.
func (w *world) anyConsumer(do func(*simConsumer)) {
	if len(w.consumers) == 0 {
		return
	}
	if c := pick(w, w.consumers...); !c.dead && !c.stopped {
		do(c)
	}
}

func (w *world) anyLink(do func(*simLink)) {
	w.anyConsumer(func(c *simConsumer) {
		if c.link != nil {
			do(c.link)
		}
	})
}

func (w *world) breakLink() { w.anyLink((*simLink).scheduleCut) }
func (w *world) stallLink() { w.anyLink((*simLink).stall) }

// startOutage takes a consumer's second link out of service, or that link's best route.
func (w *world) startOutage() {
	w.anyConsumer(func(c *simConsumer) {
		*pick(w, &c.outage, &c.detour) = w.faultEnd()
		if c.link != nil && c.link.kind == 1 {
			c.link.scheduleCut()
		}
	})
}

func (w *world) stopNATS() {
	w.natsBack = w.faultEnd()
	w.logf("NATS is down until %v", w.natsBack)
}

func (w *world) leave() { w.anyConsumer((*simConsumer).leave) }

func (w *world) failConsumer() {
	w.anyConsumer(func(c *simConsumer) {
		c.failing = !c.leaving || c.failing
		c.leave()
	})
}

func (w *world) freezeConsumer() {
	w.anyConsumer(func(c *simConsumer) {
		c.frozenUntil, c.hadFault = max(c.frozenUntil, w.faultEnd()), true
		w.logf("consumer %d is frozen until %v", c.number, c.frozenUntil)
	})
}

func (w *world) killConsumer() {
	w.anyConsumer(func(c *simConsumer) {
		w.logf("consumer %d is killed", c.number)
		c.dead, c.hadFault = true, true
		c.close(&c.link)
		c.close(&c.dialed)
		c.close(&c.drained)
		if w.chance(50) {
			w.at(w.faultEnd(), nil, w.startConsumer)
		}
	})
}

func (w *world) freezeProducer() {
	p := w.producer
	p.frozenUntil = max(p.frozenUntil, w.faultEnd())
	w.logf("the producer is frozen until %v", p.frozenUntil)
	for _, c := range w.consumers {
		c.hadFault = true
	}
}

func (w *world) killProducer() {
	if p := w.producer; !p.dead {
		w.logf("the producer is killed, and another starts")
		p.exit()
		w.reached["producer restarted"]++
		w.startProducer()
	}
}
