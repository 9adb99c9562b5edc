package stages

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// Batch returns a processor that copies every n frames into one frame, which has a new outermost dimension and is in the
// same memory. If the frames have parts, the batch has the same parts, and each gets the new dimension. A batch has the
// identity, time, metadata and trace of its first frame, and the flags of all of them.
//
// A batch is sent early, with fewer rows, when the format changes or the input ends. If wait is not 0, it is also sent
// when its first frame has waited that long.
//
// A batch has a [pipeline.Item] for each of its frames, and [BatchPart] finds a frame's data and its number of rows.
// Rows that a frame does not have, and absent parts, are filled with zeros. A short frame gets the batch flagged
// [pipeline.Padded], and also [pipeline.Incomplete] unless its format has [pipeline.Format.VariableRows].
//
// A batch has no items if n is over [pipeline.MaxItems], or if they could need more than [pipeline.MaxSideData]. It then
// gets both flags for any short frame, and frames with parts are refused.
func Batch(n int, wait time.Duration) pipeline.Processor {
	return stagekit.Processor("batch", batchStage{n, wait}.open)
}

type batchStage struct {
	n    int
	wait time.Duration
}

func (s batchStage) open(env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	switch {
	case err != nil:
		return nil, err
	case s.wait < 0:
		return nil, fmt.Errorf("a wait of %s: it cannot be negative", s.wait)
	case env.Workers() > 1:
		return nil, errors.New("it must see every frame, so it cannot have workers: leave out Node.Workers")
	}
	format, err := batchFormat(in.Format, s.n)
	if err != nil {
		return nil, err
	}
	b := &batcher{batchStage: s, in: in, hasItems: format.Items > 0, lengths: make([]int, len(format.Parts))}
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
	in       pipeline.Input
	out      *pipeline.Output
	hasItems bool
	timer    *time.Timer

	mu      sync.Mutex
	count   int // frames in the draft; with 0 there is no draft
	draft   pipeline.Draft
	flags   pipeline.Flags
	first   time.Time // the capture time of the draft's first frame
	due     time.Time
	lengths []int       // of the parts of the batch being sent
	zeros   *gpu.Buffer // the source of padding on a GPU, allocated for the first short frame
}

func (b *batcher) add(ctx context.Context, f pipeline.Frame) (err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.count == 0 {
		if b.draft, err = b.out.Claim(ctx); err != nil {
			return err
		}
		b.draft.ClearItems()
		b.flags, b.first = 0, f.Captured()
		if b.wait > 0 {
			b.due = time.Now().Add(b.wait)
			b.timer.Reset(b.wait)
		}
	}
	if err = b.append(f); err != nil {
		if b.count == 0 {
			b.draft.Discard()
		}
		return err // the pipeline counts this frame as dropped, and b.close counts the earlier ones
	}
	b.count++
	b.flags |= f.Flags()
	if b.count == b.n {
		return b.send()
	}
	return nil
}

func (b *batcher) append(f pipeline.Frame) (err error) {
	parts := b.in.Format.Parts
	if len(parts) == 0 {
		err = b.place(b.draft.Data(), &b.in.Format, pipeline.Part{Data: f.Data(), Present: true})
	}
	for i := 0; i < len(parts) && err == nil; i++ {
		err = b.place(b.draft.Part(parts[i].Name), &parts[i], f.Part(parts[i].Name))
	}
	switch {
	case err != nil:
		return err
	case b.hasItems:
		return b.draft.AddItem(f, b.count, f.Captured().Sub(b.first))
	}
	b.draft.Link(f)
	return nil
}

// place copies a frame, or one of its parts, to the next row of the batch's array. It fills the rest of the row with zeros.
func (b *batcher) place(array gpu.Span, format *pipeline.Format, part pipeline.Part) (err error) {
	row, n := array.Slice(b.count*format.Size, (b.count+1)*format.Size), part.Data.Len()
	if n > 0 {
		err = b.copy(row, part.Data)
	}
	if err != nil || n == format.Size {
		return err
	}
	if part.Present {
		b.flags |= pipeline.Padded
	}
	if part.Present && (!b.hasItems || !hasWholeRows(format, n)) {
		b.flags |= pipeline.Incomplete
	}
	rest := row.Slice(n, format.Size)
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

// hasWholeRows reports whether n bytes are a whole frame of a format whose rows may vary. The last row may have the
// padding that its stride allows.
func hasWholeRows(format *pipeline.Format, n int) bool {
	if !format.VariableRows {
		return false
	}
	rows := format.Rows(n)
	whole, _ := format.RowBytes(rows)
	return n == whole || format.Strides != nil && n <= rows*format.Strides[0]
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
	if len(b.lengths) == 0 {
		return b.draft.Send(n * b.in.Format.Size)
	}
	for i := range b.lengths {
		b.lengths[i] = n * b.in.Format.Parts[i].Size
	}
	return b.draft.SendParts(b.lengths...)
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
