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
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// AlignConfig says which frames [Align] joins, and how long it waits for them.
type AlignConfig struct {
	// Tolerance is the largest difference, in either direction, between two capture times that match.
	Tolerance time.Duration
	// Deadline is how long a frame of the first input waits for its matches, counted from its arrival. Time spent waiting
	// for an output slot does not count. With 0 there is no limit, which suits recordings.
	Deadline time.Duration
	// SharedDeviceClock says that the inputs on [pipeline.DeviceClock] all use the same clock, so their times can be compared.
	SharedDeviceClock bool
}

// Align returns a processor that joins two to eight inputs by capture time. Add it with [pipeline.Pipeline.Join].
//
// The first input is the leader. For each of its frames, Align finds every other input's nearest frame within the
// tolerance, and copies them all into one output frame in the leader's memory. Read the parts with [Part], and their
// formats with [PartFormats]. The output has the leader's sequence number, time and trace, and the flags of all its parts.
// If an input has no match, the output is also flagged [pipeline.Incomplete]. Its metadata is used to locate the parts.
//
// One frame may match several of the leader's. A frame that matches none is dropped as "unmatched". Align starts when
// every input has a format, and the inputs must be on the same clock. Rather than hold the last free slot of a live
// input, it stops waiting for a match, or drops that input's oldest frame.
func Align(c AlignConfig) pipeline.Processor { return stagekit.Processor("align", c.open) }

func (c AlignConfig) check(inputs []pipeline.Input) error {
	if len(inputs) < 2 || len(inputs) > maxParts {
		return fmt.Errorf("it joins from 2 to %d inputs, not %d: add it with Pipeline.Join", maxParts, len(inputs))
	}
	if c.Tolerance < 0 || c.Deadline < 0 {
		return fmt.Errorf("a tolerance of %s and a deadline of %s: neither can be negative", c.Tolerance, c.Deadline)
	}
	lead := inputs[0]
	for _, in := range inputs[1:] {
		if in.Format.Clock != lead.Format.Clock {
			return fmt.Errorf("%s is timed by the %s clock, but %s by the %s clock: their times cannot be compared, so use one clock for both",
				lead.From, cmp.Or(lead.Format.Clock, "realtime"), in.From, cmp.Or(in.Format.Clock, "realtime"))
		}
	}
	if lead.Format.Clock == pipeline.DeviceClock && !c.SharedDeviceClock {
		return fmt.Errorf("%s and %s are timed by their devices' own clocks: if those are one clock, set SharedDeviceClock", lead.From, inputs[1].From)
	}
	return nil
}

func (c AlignConfig) open(env *pipeline.Env) (pipeline.Handler, error) {
	inputs := env.Inputs()
	if err := c.check(inputs); err != nil {
		return nil, err
	}
	format, err := alignedFormat(inputs)
	if err != nil {
		return nil, err
	}
	a := &aligner{AlignConfig: c, env: env, queues: make([]alignQueue, len(inputs))}
	if a.copier, err = newCopier(env, inputs[0].Memory); err != nil {
		return nil, err
	}
	for i, in := range inputs {
		q := &a.queues[i]
		q.slots, q.live = in.Slots, in.Live
		if r := in.Format.Rate; r.Num > 0 {
			q.near = time.Duration(min(float64(r.Den)/float64(r.Num)/4*float64(time.Second), float64(c.Tolerance), 1e18))
		}
	}
	if a.out, err = env.NewOutput(pipeline.OutputConfig{Format: format, Memory: inputs[0].Memory}); err != nil {
		return nil, err
	}
	a.timer = startTimer(env, func(ctx context.Context) error { return a.update(ctx, nil) })
	env.OnInputEnd(func(ctx context.Context, i int) error { return a.update(ctx, a.queues[i:i+1]) })
	env.OnEnd(func(ctx context.Context, _ pipeline.End) error { return a.update(ctx, a.queues) })
	env.Defer(a.close)
	return a.add, nil
}

type aligner struct {
	AlignConfig
	copier
	env   *pipeline.Env
	out   *pipeline.Output
	timer *time.Timer // for the deadline of the oldest leader frame

	mu      sync.Mutex
	queues  []alignQueue
	stalled time.Duration // total time spent waiting for output slots, during which no input could arrive
}

// An alignQueue queues one input's frames. Except in the leader's queue, capture times never decrease.
type alignQueue struct {
	fifo.Queue[alignFrame]
	slots int
	near  time.Duration // at the input's frame rate, no later frame can be nearer than a match this near
	live  bool
	ended bool
}

// overrunning reports whether a live source has no slot left for its next frame. It is false for a ring
// of one slot, where that cannot be avoided.
func (q alignQueue) overrunning() bool { return q.live && q.slots > 1 && q.Len() >= q.slots }

type alignFrame struct {
	pipeline.Frame
	at   time.Time
	due  time.Time // the deadline, minus aligner.stalled
	used bool
}

func (a *aligner) add(ctx context.Context, f pipeline.Frame) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	q, held := &a.queues[f.Input()], alignFrame{Frame: f.Retain(), at: f.Captured()}
	if f.Input() == 0 {
		held.due = time.Now().Add(a.Deadline - a.stalled)
	} else if q.Len() > 0 && held.at.Before(q.At(q.Len()-1).at) {
		a.dropAll(q, "unmatched") // the input's clock has stepped back, and these frames would block the queue
	}
	q.Push(held)
	return a.advance(ctx)
}

// update marks some inputs as ended, if there are any, and advances.
func (a *aligner) update(ctx context.Context, ended []alignQueue) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for i := range ended {
		ended[i].ended = true
	}
	return a.advance(ctx)
}

// advance sends each leader frame whose matches are final or whose wait is over. It drops frames that can no longer match.
func (a *aligner) advance(ctx context.Context) error {
	lead, others := &a.queues[0], a.queues[1:]
	for lead.Len() > 0 {
		head, final := lead.At(0), true
		for i := range others {
			final = a.seekNearest(&others[i], head.at) && final
		}
		if !final && !slices.ContainsFunc(a.queues, alignQueue.overrunning) {
			if a.Deadline == 0 {
				return nil
			}
			if wait := time.Until(head.due.Add(a.stalled)); wait > 0 {
				a.timer.Reset(wait)
				return nil
			}
		}
		if err := a.send(ctx); err != nil {
			return err
		}
	}
	for i := range others {
		if q := &others[i]; lead.ended {
			a.dropAll(q, "unmatched")
		} else if q.overrunning() {
			a.drop(q, "unmatched")
		}
	}
	return nil
}

// seekNearest drops frames until the one nearest to the given time is first, and reports whether no nearer one can arrive.
// The leader's times do not decrease, so a dropped frame could not have been the nearest to a later one.
func (a *aligner) seekNearest(q *alignQueue, at time.Time) bool {
	for q.Len() > 0 {
		behind := at.Sub(q.At(0).at)
		if behind > a.Tolerance || behind > 0 && q.Len() > 1 && q.At(1).at.Sub(at) < behind {
			a.drop(q, "unmatched")
			continue
		}
		return q.ended || behind <= q.near || q.Len() > 1 || q.slots == 1
	}
	return q.ended
}

// send joins the leader's oldest frame with the first frame of each other queue that matches it.
func (a *aligner) send(ctx context.Context) error {
	start := time.Now()
	d, err := a.out.Claim(ctx)
	if err != nil {
		return err
	}
	a.stalled += time.Since(start)
	head := a.queues[0].At(0)
	d.Inherit(head.Frame)
	metadata, flags, end := make([]byte, 0, pipeline.MaxMetadata), pipeline.Flags(0), 0
	for i := range a.queues {
		q := &a.queues[i]
		if q.Len() == 0 || q.At(0).at.Sub(head.at) > a.Tolerance {
			metadata, flags = appendPart(metadata, partMissing, 0), flags|pipeline.Incomplete
			continue
		}
		part, at := q.At(0), size.RoundUp(end, partAlignment)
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
	a.drop(&a.queues[0], "")
	return d.Send(end)
}

// drop releases a queue's oldest frame, and counts it as dropped unless it was sent as a part.
func (a *aligner) drop(q *alignQueue, cause string) {
	f := q.Pop()
	if !f.used {
		a.env.DropFrame(f.Frame, cause)
	}
	f.Release(a.stream)
}

func (a *aligner) dropAll(q *alignQueue, cause string) {
	for q.Len() > 0 {
		a.drop(q, cause)
	}
}

func (a *aligner) close() error {
	for i := range a.queues {
		a.dropAll(&a.queues[i], "abandoned")
	}
	return nil
}
