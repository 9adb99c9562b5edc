package stages

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// BatchKind is the [pipeline.Format.Kind] of the frames that [Batch] sends. The format keeps the input's attributes, and
// its attribute "batch_of" holds the input's kind.
const BatchKind = "batch"

// Batch returns a processor that copies every n frames into one frame, which has a new outermost dimension and is in the
// same memory. A batch has the sequence number, time, metadata and trace of its first frame, and the flags of all of them.
//
// A batch is sent early, with fewer frames and so fewer bytes, when the format changes or the input ends. If wait is not
// 0, it is also sent when its first frame has waited that long. A frame that is shorter than its format is padded with
// zeros, and its batch is flagged [pipeline.Incomplete] and [pipeline.Padded].
func Batch(n int, wait time.Duration) pipeline.Processor {
	return stagekit.Processor("batch", batchStage{n, wait}.open)
}

type batchStage struct {
	n    int
	wait time.Duration
}

func (s batchStage) format(in pipeline.Format) (pipeline.Format, error) {
	if s.n < 1 || s.n > gpuring.MaxSlotSize/in.Size {
		return in, fmt.Errorf("a batch of %d frames of %d bytes: it must hold at least one, and at most 1 GiB", s.n, in.Size)
	}
	if s.wait < 0 {
		return in, fmt.Errorf("a wait of %s: it cannot be negative", s.wait)
	}
	out := in
	out.Kind, out.Size, out.Shape = BatchKind, s.n*in.Size, slices.Concat([]int{s.n}, in.Shape)
	out.Attrs = map[string]string{}
	maps.Copy(out.Attrs, in.Attrs)
	out.Attrs["batch_of"] = in.Kind
	out.Rate.Den *= s.n
	if in.Rate.Den > math.MaxInt/s.n {
		out.Rate = pipeline.Rate{}
	}
	dense, step := make([]int, len(in.Shape)), max(in.Type.Size(), 1)
	for i, n := range slices.Backward(in.Shape) {
		dense[i], step = step, step*n
	}
	if in.Strides != nil {
		out.Strides = slices.Concat([]int{in.Size}, in.Strides)
	} else if step != in.Size {
		out.Strides = slices.Concat([]int{in.Size}, dense)
	}
	return out, nil
}

func (s batchStage) open(env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	format, err := s.format(in.Format)
	if err != nil {
		return nil, err
	}
	b := &batcher{batchStage: s, in: in}
	if b.copier, err = newCopier(env, in.Memory); err != nil {
		return nil, err
	}
	if b.out, err = env.NewOutput(pipeline.OutputConfig{Format: format, Memory: in.Memory}); err != nil {
		return nil, err
	}
	b.timer = startTimer(env, func(context.Context) error { return b.flush(true) })
	env.OnEnd(func(context.Context, pipeline.End) error { return b.flush(false) })
	env.Defer(b.close)
	return b.add, nil
}

type batcher struct {
	batchStage
	copier
	in    pipeline.Input
	out   *pipeline.Output
	timer *time.Timer

	mu    sync.Mutex
	count int // frames in the draft; with 0 there is no draft
	draft pipeline.Draft
	flags pipeline.Flags
	due   time.Time
	zeros *gpu.Buffer // the source of padding on a GPU, allocated for the first short frame
}

func (b *batcher) add(ctx context.Context, f pipeline.Frame) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.count == 0 {
		if b.draft, err = b.out.Claim(ctx); err != nil {
			return err
		}
		b.flags = 0
		if b.wait > 0 {
			b.due = time.Now().Add(b.wait)
			b.timer.Reset(b.wait)
		}
	}
	size, data := b.in.Format.Size, f.Data()
	place := b.draft.Data().Slice(b.count*size, (b.count+1)*size)
	if err = b.copy(place, data); err == nil && data.Len() < size {
		err = b.pad(place.Slice(data.Len(), size))
	}
	if err != nil {
		if b.count == 0 {
			b.draft.Discard()
		}
		return err // the pipeline counts this frame as dropped, and b.close counts the earlier ones
	}
	b.count++
	b.flags |= f.Flags()
	b.draft.Link(f)
	if b.count == b.n {
		return b.send()
	}
	return nil
}

func (b *batcher) pad(rest gpu.Span) (err error) {
	b.flags |= pipeline.Incomplete | pipeline.Padded
	if !b.in.Memory.OnDevice() {
		clear(rest.Bytes())
		return nil
	}
	if b.zeros == nil {
		if b.zeros, err = b.in.Memory.Device().Pinned().Alloc(b.in.Format.Size); err != nil {
			return err
		}
	}
	return b.copy(rest, b.zeros.Span().Slice(0, rest.Len()))
}

// flush sends a partial batch. The timer passes onlyIfDue, because it may have fired for a batch that has since been sent.
func (b *batcher) flush(onlyIfDue bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if onlyIfDue && time.Now().Before(b.due) {
		return nil
	}
	return b.send()
}

func (b *batcher) send() error {
	n := b.count
	if n == 0 {
		return nil
	}
	b.count = 0
	b.timer.Stop()
	b.draft.SetFlags(b.flags)
	return b.draft.Send(n * b.in.Format.Size)
}

func (b *batcher) close() error {
	if b.count > 0 {
		b.draft.Drop("abandoned")
	}
	if b.zeros != nil {
		return b.zeros.Free()
	}
	return nil
}

// A copier copies a stage's input frames into its output slots. If any of them is on a GPU, it enqueues the copies on the
// stage's CUDA stream. Otherwise it copies synchronously.
type copier struct{ stream *gpu.Stream }

func (c copier) copy(dst, src gpu.Span) error {
	if c.stream == nil {
		return gpu.Copy(dst, src)
	}
	return c.stream.Copy(dst, src)
}

func newCopier(env *pipeline.Env, memory gpu.Memory) (c copier, err error) {
	onDevice := memory
	for _, in := range env.Inputs() {
		env.NoteCopy(in.Memory, memory)
		if !onDevice.OnDevice() {
			onDevice = in.Memory
		}
	}
	if onDevice.OnDevice() {
		c.stream, err = env.Stream(onDevice.Device())
	}
	return c, err
}

// startTimer returns a stopped timer. Each time that it fires, f runs on a goroutine of the stage, concurrently with the handler.
func startTimer(env *pipeline.Env, f func(context.Context) error) *time.Timer {
	timer := time.NewTimer(time.Hour)
	timer.Stop()
	stagekit.OnTick(env, timer.C, f)
	return timer
}
