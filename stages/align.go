package stages

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/pipeline"
)

// AlignConfig says which frames [Align] puts together, and how long it waits for them.
type AlignConfig struct {
	// Tolerance is how far apart, either way, two capture times may be and still match.
	Tolerance time.Duration
	// Deadline is how long a frame of the first input waits for the others, from its arrival. Time
	// lost to backpressure does not count. With 0 there is no limit, which suits recordings.
	Deadline time.Duration
	// SharedDeviceClock says that inputs on [pipeline.DeviceClock] all read the same one.
	SharedDeviceClock bool
}

// Align returns a processor that joins from two to eight inputs by capture time:
//
//	p.Join(stages.Align(stages.AlignConfig{Tolerance: 10 * time.Millisecond, Deadline: 100 * time.Millisecond}), camera, radar)
//
// The first input leads. For each of its frames, Align sends one that holds a copy of it, and of each
// other input's nearest frame within the tolerance, in the first input's memory. Read them with [Part]
// and [PartFormats]. The frame has the leader's sequence number, time and trace, and the flags of all
// its parts; if one is missing, also [pipeline.Incomplete]. Its metadata locates the parts.
//
// A frame may be the nearest for several. One that is never used is counted as "unmatched". Inputs on
// different clocks are refused. Align opens when every input has a format. It gives up waiting, or
// drops the oldest frame, rather than hold the last slot of a live input.
func Align(c AlignConfig) pipeline.Processor { return alignStage{c} }

type alignStage struct{ AlignConfig }

func (alignStage) Name() string { return "align" }

func (c alignStage) check(inputs []pipeline.Input) error {
	if len(inputs) < 2 || len(inputs) > maxParts {
		return fmt.Errorf("it joins from 2 to %d inputs, not %d: add it with Pipeline.Join", maxParts, len(inputs))
	}
	if c.Tolerance < 0 || c.Deadline < 0 {
		return fmt.Errorf("a tolerance of %s and a deadline of %s: neither can be negative", c.Tolerance, c.Deadline)
	}
	lead := inputs[0]
	for _, in := range inputs[1:] {
		if in.Format.Clock != lead.Format.Clock {
			return fmt.Errorf("%s is timed by the %s clock, but %s by the %s clock: their times cannot be compared, so capture both by one",
				lead.From, cmp.Or(lead.Format.Clock, "realtime"), in.From, cmp.Or(in.Format.Clock, "realtime"))
		}
	}
	if lead.Format.Clock == pipeline.DeviceClock && !c.SharedDeviceClock {
		return fmt.Errorf("%s and %s are timed by their devices' own clocks: if those are one clock, set SharedDeviceClock", lead.From, inputs[1].From)
	}
	return nil
}

func (c alignStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	inputs := env.Inputs()
	if err := c.check(inputs); err != nil {
		return nil, err
	}
	format, err := alignedFormat(inputs)
	if err != nil {
		return nil, err
	}
	a := &aligner{AlignConfig: c.AlignConfig, env: env, lanes: make([]alignLane, len(inputs))}
	if a.gatherer, err = newGatherer(env, inputs[0].Memory); err != nil {
		return nil, err
	}
	for i, in := range inputs {
		l := &a.lanes[i]
		l.slots, l.live = in.Slots, in.Live
		if r := in.Format.Rate; r.Num > 0 {
			l.near = time.Duration(min(float64(r.Den)/float64(r.Num)/4*float64(time.Second), float64(c.Tolerance), 1e18))
		}
	}
	if a.out, err = env.NewOutput(pipeline.OutputConfig{Format: format, Memory: inputs[0].Memory}); err != nil {
		return nil, err
	}
	a.alarm = startAlarm(env, &a.mu, a.advance)
	env.OnInputEnd(func(ctx context.Context, i int) error { return a.end(ctx, a.lanes[i:i+1]) })
	env.OnEnd(func(ctx context.Context, _ pipeline.End) error { return a.end(ctx, a.lanes) })
	env.Defer(a.close)
	return a.add, nil
}

type aligner struct {
	AlignConfig
	gatherer
	env   *pipeline.Env
	out   *pipeline.Output
	alarm *time.Timer

	mu      sync.Mutex
	lanes   []alignLane
	stalled time.Duration // spent waiting for slots, while nothing could arrive
}

// An alignLane holds one input's frames. All but the leader's are in order of time.
type alignLane struct {
	fifo.Queue[alignFrame]
	slots int
	near  time.Duration // at the input's rate, no later frame can beat one that is this near
	live  bool
	ended bool
}

// overrunning reports whether a live source has no slot left for its next frame. With a ring of one
// there is nothing to be done about that.
func (l alignLane) overrunning() bool { return l.live && l.slots > 1 && l.Len() >= l.slots }

type alignFrame struct {
	pipeline.Frame
	at   time.Time
	due  time.Time // less aligner.stalled
	used bool
}

func (a *aligner) add(ctx context.Context, f pipeline.Frame) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	l, held := &a.lanes[f.Input()], alignFrame{Frame: f.Retain(), at: f.Captured()}
	if f.Input() == 0 {
		held.due = time.Now().Add(a.Deadline - a.stalled)
	} else if l.Len() > 0 && held.at.Before(l.At(l.Len()-1).at) {
		a.dropAll(l, "unmatched") // its clock has stepped back, and these would block the lane
	}
	l.Push(held)
	return a.advance(ctx)
}

func (a *aligner) end(ctx context.Context, lanes []alignLane) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := range lanes {
		lanes[i].ended = true
	}
	return a.advance(ctx)
}

// advance sends every leading frame that need wait no longer, and drops what can no longer be used.
func (a *aligner) advance(ctx context.Context) error {
	lead, others := &a.lanes[0], a.lanes[1:]
	for lead.Len() > 0 {
		head, settled := lead.At(0), true
		for i := range others {
			settled = a.settle(&others[i], head.at) && settled
		}
		if !settled && !slices.ContainsFunc(a.lanes, alignLane.overrunning) {
			if a.Deadline == 0 {
				return nil
			}
			if wait := time.Until(head.due.Add(a.stalled)); wait > 0 {
				a.alarm.Reset(wait)
				return nil
			}
		}
		if err := a.send(ctx); err != nil {
			return err
		}
	}
	for i := range others {
		if l := &others[i]; lead.ended {
			a.dropAll(l, "unmatched")
		} else if l.overrunning() {
			a.drop(l, "unmatched")
		}
	}
	return nil
}

// settle brings the lane's nearest frame to the front, and reports whether no nearer one can come.
// Leading times do not go back, so what is passed over will never be the nearest.
func (a *aligner) settle(l *alignLane, at time.Time) bool {
	for l.Len() > 0 {
		behind := at.Sub(l.At(0).at)
		if behind > a.Tolerance || behind > 0 && l.Len() > 1 && l.At(1).at.Sub(at) < behind {
			a.drop(l, "unmatched")
			continue
		}
		return l.ended || behind <= l.near || l.Len() > 1 || l.slots == 1
	}
	return l.ended
}

// send joins the oldest leading frame with the front of each lane.
func (a *aligner) send(ctx context.Context) error {
	start := time.Now()
	d, err := a.out.Claim(ctx)
	if err != nil {
		return err
	}
	a.stalled += time.Since(start)
	head := a.lanes[0].At(0)
	d.Inherit(head.Frame)
	var (
		space [pipeline.MaxMetadata]byte
		flags pipeline.Flags
		end   int
	)
	metadata := space[:0]
	for i := range a.lanes {
		l := &a.lanes[i]
		if l.Len() == 0 || l.At(0).at.Sub(head.at) > a.Tolerance {
			metadata, flags = appendPart(metadata, partMissing, 0), flags|pipeline.Incomplete
			continue
		}
		part, at := l.At(0), size.RoundUp(end, partAlignment)
		d.Link(part.Frame)
		data := part.Data()
		end, part.used = at+data.Len(), true
		metadata, flags = appendPart(metadata, uint32(data.Len()), part.at.Sub(head.at)), flags|part.Flags()
		if err := a.copy(d.Data().Slice(at, end), data); err != nil {
			d.Discard()
			return err
		}
	}
	d.SetFlags(flags)
	_ = d.SetMetadata(metadata) // maxParts entries fit
	a.drop(&a.lanes[0], "")
	return d.Send(end)
}

// drop releases a lane's oldest frame, and counts it unless it was used.
func (a *aligner) drop(l *alignLane, cause string) {
	f := l.Pop()
	if !f.used {
		a.env.DropFrame(f.Frame, cause)
	}
	f.Release(a.stream)
}

func (a *aligner) dropAll(l *alignLane, cause string) {
	for l.Len() > 0 {
		a.drop(l, cause)
	}
}

func (a *aligner) close() error {
	for i := range a.lanes {
		a.dropAll(&a.lanes[i], "abandoned")
	}
	return nil
}
