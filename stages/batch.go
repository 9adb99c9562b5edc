package stages

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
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
//
// # After Each
//
// After [pipeline.Pipeline.Each], a batch takes its frames from all the feeds, in turn. It has an identity of its own, no
// metadata, the capture time of its first item and the ingest time of its oldest. It always has items, so n is at most
// [pipeline.MaxItems]. Its ring has four slots, unless [pipeline.Node.Slots] says otherwise.
//
// Its format states no rate, and only the attributes that give the frames' layout, so it stays the same as feeds come
// and go. It changes only for a new metadata entry, or for a feed of another shape when there are no others. While there
// are, such a feed is refused, and fails alone. So does a feed in other memory than the first.
//
// The format's clock is [pipeline.Realtime]. The times of a feed on another clock are converted, as by
// [pipeline.ClockConverter]. A recording on a device's clock cannot be, so its items get their ingest times.
//
// If a feed's last stage is video.RGB or video.Tensor, Batch does its work, straight into the batch. On a GPU that is one
// kernel launch for all the pictures.
func Batch(n int, wait time.Duration) pipeline.Processor { return batchStage{n, wait} }

type batchStage struct {
	n    int
	wait time.Duration
}

func (batchStage) Name() string { return "batch" }

func (s batchStage) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in, err := stagekit.SoleInput(env)
	switch {
	case err != nil:
		return nil, err
	case s.wait < 0:
		return nil, fmt.Errorf("a wait of %s: it cannot be negative", s.wait)
	case env.Workers() > 1:
		return nil, errors.New("it must see every frame, so it cannot have workers: leave out Node.Workers")
	case in.Set:
		return nil, s.openForFeeds(env) // each feed gets a handler of its own
	}
	if err := stagekit.Uncompressed(in); err != nil {
		return nil, err
	}
	format, err := batchFormat(in.Format, s.n)
	if err != nil {
		return nil, err
	}
	b := s.newBatcher(env)
	b.memory, b.hasItems = in.Memory, format.Items > 0
	if b.copier, err = newCopier(env, in.Memory); err != nil {
		return nil, err
	}
	out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Memory: in.Memory})
	if err != nil {
		return nil, err
	}
	b.setOutput(out, in.Format)
	if in.Memory.OnDevice() && len(in.Format.Parts) == 0 { // only padding may block, as it allocates
		env.InlineIf(func(f pipeline.Frame) bool { return f.Data().Len() == in.Format.Size })
	}
	return b.add, nil
}

type batcher struct {
	batchStage
	copier
	env      *pipeline.Env
	memory   gpu.Memory
	hasItems bool
	timer    *time.Timer

	mu      sync.Mutex
	out     *pipeline.Output
	frame   pipeline.Format // of each frame in a batch
	count   int             // frames in the draft; with 0 there is no draft
	draft   pipeline.Draft
	flags   pipeline.Flags
	first   time.Time // the capture time of the draft's first frame
	oldest  time.Time // after Each, the earliest of its frames' ingest times
	due     time.Time
	lengths []int       // of the parts of the batch being sent
	zeros   *gpu.Buffer // the source of padding on a GPU, allocated for the first short frame
	fused   fusedFrames
}

func (s batchStage) newBatcher(env *pipeline.Env) *batcher {
	b := &batcher{batchStage: s, env: env}
	b.timer = startTimer(env, func(context.Context) error { return b.flush(true) })
	env.OnEnd(func(context.Context, pipeline.End) error { return b.flush(false) })
	env.Defer(func() error { b.abandon(); return nil })
	return b
}

func (b *batcher) setOutput(out *pipeline.Output, frame pipeline.Format) {
	b.out, b.frame, b.lengths = out, frame, make([]int, len(frame.Parts))
}

func (b *batcher) add(ctx context.Context, f pipeline.Frame) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.count == 0 {
		if err := b.begin(ctx, f.Captured()); err != nil {
			return err
		}
	}
	return b.added(f, b.append(f, f.Captured()))
}

// begin claims the draft for a first frame.
func (b *batcher) begin(ctx context.Context, captured time.Time) (err error) {
	if b.draft, err = b.out.Claim(ctx); err != nil {
		return err
	}
	b.draft.ClearItems()
	b.flags, b.first = 0, captured
	if b.wait > 0 {
		b.due = time.Now().Add(b.wait)
		b.timer.Reset(b.wait)
	}
	return nil
}

// added counts a frame, unless err says that it could not be added, and sends the batch if it is full.
func (b *batcher) added(f pipeline.Frame, err error) error {
	if err != nil {
		if b.count == 0 {
			b.draft.Discard()
		}
		return err // the pipeline counts this frame as dropped, and b.abandon counts the earlier ones
	}
	b.count++
	b.flags |= f.Flags()
	if b.count == b.n {
		return b.send()
	}
	return nil
}

func (b *batcher) append(f pipeline.Frame, captured time.Time) (err error) {
	parts := b.frame.Parts
	if len(parts) == 0 {
		err = b.place(b.draft.Data(), &b.frame, pipeline.Part{Data: f.Data(), Present: true})
	}
	for i := 0; i < len(parts) && err == nil; i++ {
		err = b.place(b.draft.Part(parts[i].Name), &parts[i], f.Part(parts[i].Name))
	}
	switch {
	case err != nil:
		return err
	case b.hasItems:
		return b.draft.AddItem(f, b.count, captured.Sub(b.first))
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
	if !b.memory.OnDevice() {
		clear(rest.Bytes())
		return nil
	}
	if b.zeros == nil || b.zeros.Len() < b.frame.Size { // it at least doubles, because the old one stays until the end
		if b.zeros, err = b.memory.Device().Pinned().Alloc(1 << bits.Len(uint(b.frame.Size-1))); err != nil {
			return err
		}
		b.env.Defer(b.zeros.Free)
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
	if err := b.convert(); err != nil {
		return err
	}
	b.count = 0
	b.timer.Stop()
	b.draft.SetFlags(b.flags)
	if len(b.lengths) == 0 {
		return b.draft.Send(n * b.frame.Size)
	}
	for i := range b.lengths {
		b.lengths[i] = n * b.frame.Parts[i].Size
	}
	return b.draft.SendParts(b.lengths...)
}

// abandon drops the unfinished batch, if there is one.
func (b *batcher) abandon() {
	if b.count > 0 {
		b.count = 0
		b.draft.Drop("abandoned")
	}
}
