package stages

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/binary"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

//go:embed pattern.ptx
var patternPTX string

const patternKind = "pattern"

// PatternConfig describes the frames that [Pattern] generates.
type PatternConfig struct {
	FrameBytes int        // the size of each frame
	Frames     uint64     // how many frames to send; 0 means no limit
	First      uint64     // the first frame's sequence number
	Memory     gpu.Memory // where the ring is allocated; the default is host memory
	Slots      int        // the number of slots in the ring; with 0 it depends on FrameBytes
	// Verifiable derives every byte of each frame from its sequence number, so that [Verify] can check it. Otherwise each
	// slot is filled once, and only its first 8 bytes are rewritten for each frame, which is much faster.
	Verifiable bool
}

// Pattern returns a source of test frames. On a GPU, a kernel generates them.
func Pattern(c PatternConfig) pipeline.Source { return stagekit.Source(patternKind, c.produce) }

func (p PatternConfig) produce(ctx context.Context, env *pipeline.Env) error {
	fill := func(data gpu.Span, sequence uint64) error {
		fillPattern(data.Bytes(), sequence)
		return nil
	}
	var g *stagekit.GPU
	if p.Memory.OnDevice() {
		if _, err := env.SharedStream(p.Memory.Device()); err != nil { // NewGPU then gets the same stream
			return err
		}
		g = stagekit.NewGPU(env, p.Memory.Device(), patternPTX)
		kernel, grid := g.Kernel("pattern_fill"), patternGrid(g.Device)
		if g.Err != nil {
			return g.Err
		}
		fill = func(data gpu.Span, sequence uint64) error {
			return g.Stream.Launch(kernel, grid(data), gpu.Pointer(data), gpu.Int64(int64(data.Len())), gpu.Int64(int64(sequence)))
		}
	}
	format := pipeline.Format{Kind: patternKind, Size: p.FrameBytes}
	if p.Verifiable {
		format.Attrs = map[string]string{"verifiable": "true"}
	}
	out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Memory: p.Memory, Slots: p.Slots})
	if err != nil {
		return err
	}
	for i := 0; i < out.Slots() && !p.Verifiable; i++ { // fill the slots now, so that no frame is delayed by it
		if draft, ok := out.TryClaim(); ok {
			err := fill(draft.Data(), uint64(i))
			draft.Discard()
			if err != nil {
				return err
			}
		}
	}
	if p.Memory.OnDevice() && !p.Verifiable && !env.Paced() && !env.Live() {
		return p.produceInBatches(ctx, out, g)
	}
	for i := uint64(0); err == nil && (p.Frames == 0 || i < p.Frames); i++ {
		err = stagekit.Send(ctx, out, func(d pipeline.Draft) (int, error) {
			data := d.Data()
			if !p.Verifiable {
				data = data.Slice(0, min(8, p.FrameBytes))
			}
			d.SetSequence(p.First + i)
			return p.FrameBytes, fill(data, p.First+i)
		})
	}
	return err
}

// produceInBatches claims several free slots at once, and writes the first 8 bytes of adjacent slots with a single kernel
// launch. One launch for each frame would take longer than sending the frame over a link.
func (p PatternConfig) produceInBatches(ctx context.Context, out *pipeline.Output, g *stagekit.GPU) error {
	stamp := g.Kernel("pattern_stamp")
	layout, err := gpuring.NewLayout(out.Slots(), p.FrameBytes)
	if err = cmp.Or(g.Err, err); err != nil {
		return err
	}
	var drafts, unsent []pipeline.Draft
	defer func() {
		for _, d := range unsent {
			d.Discard()
		}
	}()
	for sent := uint64(0); p.Frames == 0 || sent < p.Frames; {
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		drafts = drafts[:0]
		for ok := true; ok; d, ok = out.TryClaim() {
			// Claim at most a quarter of the ring, so that the next stages can work in parallel.
			if drafts = append(drafts, d); len(drafts) >= out.Slots()/4 || sent+uint64(len(drafts)) == p.Frames {
				break
			}
		}
		for unsent = drafts; len(unsent) > 0; {
			n := 1
			for n < len(unsent) && unsent[n].Data().Addr() == unsent[0].Data().Addr()+uintptr(n*layout.Stride) { // the ring may have changed
				n++
			}
			if err := g.Stream.Launch(stamp, gpu.Cover(n), gpu.Pointer(unsent[0].Data()), gpu.Int64(int64(layout.Stride)),
				gpu.Int64(int64(n)), gpu.Int64(int64(min(8, p.FrameBytes))), gpu.Int64(int64(p.First+sent))); err != nil {
				return err
			}
			for range n {
				d, unsent = unsent[0], unsent[1:]
				d.SetSequence(p.First + sent)
				if err := d.Send(p.FrameBytes); err != nil {
					return err
				}
				sent++
			}
		}
	}
	return nil
}

// Word i of a frame is patternWord(patternSeed(sequence) + i×patternStep), little-endian.
const patternStep = 0xd1b54a32d192ed03

func patternSeed(sequence uint64) uint64 { return (sequence + 1) * 0x9e3779b97f4a7c15 }
func patternWord(x uint64) uint64        { return x ^ x>>29 }

func fillPattern(b []byte, sequence uint64) {
	x := patternSeed(sequence)
	for ; len(b) >= 8; b, x = b[8:], x+patternStep {
		binary.LittleEndian.PutUint64(b, patternWord(x))
	}
	for i := range b {
		b[i] = byte(patternWord(x) >> (8 * i))
	}
}

// checkPattern returns the offset of the first word that is wrong, or -1.
func checkPattern(frame []byte, sequence uint64) int {
	x, b := patternSeed(sequence), frame
	for ; len(b) >= 8; b, x = b[8:], x+patternStep {
		if binary.LittleEndian.Uint64(b) != patternWord(x) {
			return len(frame) - len(b)
		}
	}
	for i := range b {
		if b[i] != byte(patternWord(x)>>(8*i)) {
			return len(frame) - len(b)
		}
	}
	return -1
}

// patternGrid returns a function that gives the grid for filling or checking a frame.
func patternGrid(device *gpu.Device) func(frame gpu.Span) gpu.Grid {
	maxThreads := 2048 * device.Info().Multiprocessors // enough to keep the whole GPU busy
	return func(frame gpu.Span) gpu.Grid { return gpu.Cover(min(frame.Len()/8+1, maxThreads)) }
}
