package process

import (
	"context"

	"github.com/penstock-go/penstock/internal/base/videocodec"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

func openEvery(s *settings) (pipeline.Processor, string) {
	s.chain.SkipsFrames = true
	return every(s.count("", "N", 0, 1, 1<<30)), ""
}

// every passes on the frames whose number is a multiple of it.
type every uint64

func (every) Name() string { return "filter" }

func (n every) OpenProcessor(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	order, _ := env.Carried().(*displayOrder)
	if order == nil {
		order = &displayOrder{}
	}
	env.OnEnd(func(context.Context, pipeline.End) error {
		env.Carry(order, func() {})
		return nil
	})
	env.Inline()
	env.TakesUnfinished() // it reads only the header
	number := order.number
	if env.Inputs()[0].Format.Kind == stages.BatchKind { // its flags are those of many frames
		number = pipeline.Frame.Sequence
	}
	return stages.Filter(func(f pipeline.Frame) bool { return number(f)%uint64(n) == 0 }).OpenProcessor(ctx, env)
}

// A displayOrder gives decoded pictures the sequence numbers that they would have had without B-frames. Their own are in
// decoding order, so every Nth of those would be unevenly spaced in time. Other frames keep their numbers.
//
// It takes a stream for decoded video once it has seen a key frame, and for one without B-frames if it then gets to the next
// key frame without a step back.
type displayOrder struct {
	epoch, last, next uint64
	keyFrames         int
	steppedBack       bool
}

func (o *displayOrder) number(f pipeline.Frame) uint64 {
	id, key := f.ID(), f.Flags()&pipeline.KeyFrame != 0
	if id.Epoch != o.epoch || id.Sequence+4*videocodec.MaxReorder < o.next {
		*o = displayOrder{epoch: id.Epoch, last: id.Sequence, next: id.Sequence}
	}
	if key {
		o.keyFrames++
	}
	n := id.Sequence
	o.last, o.steppedBack = n, o.steppedBack || n < o.last && o.keyFrames > 0
	switch {
	case o.keyFrames != 1 && !o.steppedBack:
	case key: // it is never shown before an earlier frame, so this makes up for any gap
		n = max(n, o.next)
	default:
		n = max(n-min(n, videocodec.MaxReorder), o.next)
	}
	o.next = n + 1
	return n
}
