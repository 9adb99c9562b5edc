package stages

import (
	"context"
	_ "embed"
	"encoding/binary"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

//go:embed pattern.ptx
var patternPTX string

const patternKind = "pattern"

// PatternConfig describes a test pattern.
type PatternConfig struct {
	FrameBytes int
	// Frames is how many to make. Zero means no end.
	Frames uint64
	// First is the first frame's sequence number.
	First  uint64
	Memory gpu.Memory
	Slots  int
	// Verifiable makes every byte of every frame follow from its sequence number, for [Verify].
	// Otherwise each slot is filled once, and only its first 8 bytes are written for each frame.
	Verifiable bool
}

// Pattern returns a source of test frames, made by a kernel if they are on a GPU.
func Pattern(c PatternConfig) pipeline.Source { return pattern(c) }

type pattern PatternConfig

func (pattern) Name() string { return patternKind }

func (p pattern) Produce(ctx context.Context, env *pipeline.Env) error {
	fill := func(data gpu.Span, sequence uint64) error {
		fillPattern(data.Bytes(), sequence)
		return nil
	}
	if p.Memory.OnDevice() {
		k, err := loadPatternKernel(env, p.Memory.Device(), "pattern_fill")
		if err != nil {
			return err
		}
		fill = func(data gpu.Span, sequence uint64) error {
			return k.stream.Launch(k.kernel, k.grid(data), gpu.Pointer(data), gpu.Int64(int64(data.Len())), gpu.Int64(int64(sequence)))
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
	for i := 0; i < out.Slots() && !p.Verifiable; i++ { // ahead of the first frame, so that none waits for it
		if draft, ok := out.TryClaim(); ok {
			err := fill(draft.Data(), uint64(i))
			if draft.Discard(); err != nil {
				return err
			}
		}
	}
	for i := uint64(0); p.Frames == 0 || i < p.Frames; i++ {
		draft, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		data := draft.Data()
		if !p.Verifiable {
			data = data.Slice(0, min(8, p.FrameBytes))
		}
		if err := fill(data, p.First+i); err != nil {
			draft.Discard()
			return err
		}
		draft.SetSequence(p.First + i)
		if err := draft.Send(p.FrameBytes); err != nil {
			return err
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

type patternKernel struct {
	stream *gpu.Stream
	kernel *gpu.Kernel
	most   int // threads that fill the GPU
}

func loadPatternKernel(env *pipeline.Env, device *gpu.Device, name string) (k patternKernel, err error) {
	if k.stream, err = env.Stream(device); err != nil {
		return k, err
	}
	module, err := device.LoadPTX(patternPTX)
	if err != nil {
		return k, err
	}
	env.Defer(module.Close)
	k.kernel, err = module.Kernel(name)
	k.most = 2048 * device.Info().Multiprocessors
	return k, err
}

func (k patternKernel) grid(data gpu.Span) gpu.Grid { return gpu.Cover(min(data.Len()/8+1, k.most)) }
