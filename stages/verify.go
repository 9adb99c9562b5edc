package stages

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// Verify returns a sink that checks the frames of a [Pattern] with Verifiable set. It checks every byte, with a kernel if
// the frames are on a GPU, and it checks that the sequence numbers of each run increase. The first mismatch fails
// the pipeline.
func Verify() pipeline.Sink { return stagekit.Sink("verify", openVerifier) }

func openVerifier(env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	if in.Format.Kind != patternKind || in.Format.Attrs["verifiable"] != "true" {
		return nil, in.Mismatch("a verifiable pattern (from `producer STREAM pattern --verify`)")
	}
	check := func(_ context.Context, data gpu.Span, sequence uint64) error {
		return corrupt(sequence, checkPattern(data.Bytes(), sequence))
	}
	if in.Memory.OnDevice() {
		g := stagekit.NewGPU(env, in.Memory.Device(), patternPTX)
		v := &gpuVerifier{stream: g.Stream, kernel: g.Kernel("pattern_check"), grid: patternGrid(g.Device), results: g.Alloc(g.Device.Pinned(), 8*maxChecks)}
		if g.Err != nil {
			return nil, g.Err
		}
		env.OnEnd(func(ctx context.Context, _ pipeline.End) error { return v.collect(ctx, 0) })
		check = v.check
	}
	var epoch, next uint64
	return func(ctx context.Context, f pipeline.Frame) error {
		data, sequence := f.Data(), f.Sequence()
		if f.ID().Epoch == epoch && sequence < next {
			return fmt.Errorf("frame %d came after frame %d", sequence, next-1)
		}
		if data.Len() != in.Format.Size {
			return fmt.Errorf("frame %d has %d bytes, not %d", sequence, data.Len(), in.Format.Size)
		}
		epoch, next = f.ID().Epoch, sequence+1
		return check(ctx, data, sequence)
	}, nil
}

// corrupt returns an error for a wrong word at that offset, or nil if the offset is negative.
func corrupt(sequence uint64, offset int) error {
	if offset < 0 {
		return nil
	}
	return fmt.Errorf("frame %d is corrupt in the word at byte %d", sequence, offset)
}

// A gpuVerifier keeps many checks in flight. A check that fails writes the wrong word's offset, plus 1, to pinned memory.
type gpuVerifier struct {
	stream   *gpu.Stream
	kernel   *gpu.Kernel
	grid     func(gpu.Span) gpu.Grid
	results  gpu.Span
	launched int
	pending  fifo.Queue[pendingCheck]
}

type pendingCheck struct {
	sequence uint64
	result   gpu.Span
	done     gpu.Event
}

const maxChecks = 256

func (v *gpuVerifier) check(ctx context.Context, data gpu.Span, sequence uint64) error {
	if err := v.collect(ctx, maxChecks-1); err != nil {
		return err
	}
	at := 8 * (v.launched % maxChecks)
	result := v.results.Slice(at, at+8)
	v.launched++
	err := v.stream.Launch(v.kernel, v.grid(data), gpu.Pointer(data), gpu.Int64(int64(data.Len())), gpu.Int64(int64(sequence)), gpu.Pointer(result))
	v.pending.Push(pendingCheck{sequence, result, v.stream.Record()})
	return err
}

// collect reads the results of the checks that have finished, and waits until at most keep checks are in flight.
func (v *gpuVerifier) collect(ctx context.Context, keep int) error {
	for v.pending.Len() > keep || v.pending.Len() > 0 && v.pending.At(0).done.Done() {
		c := v.pending.Pop()
		if err := c.done.Wait(ctx); err != nil {
			return err
		}
		if err := corrupt(c.sequence, int(binary.LittleEndian.Uint64(c.result.Bytes()))-1); err != nil {
			return err
		}
	}
	return nil
}
