package stagekit

import (
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

// SoleInput returns the stage's input. It is an error if the stage has several.
func SoleInput(env *pipeline.Env) (pipeline.Input, error) {
	if n := len(env.Inputs()); n != 1 {
		return pipeline.Input{}, fmt.Errorf("it takes one input, not %d: add it with Then", n)
	}
	return env.Inputs()[0], nil
}

// InputOfKind is like [SoleInput], but also requires a kind of format. need describes that kind in the error.
func InputOfKind(env *pipeline.Env, kind, need string) (pipeline.Input, error) {
	in, err := SoleInput(env)
	if err == nil && in.Format.Kind != kind {
		err = in.Mismatch(need)
	}
	return in, err
}

// IsCompressed reports whether a format is compressed video. Its frames stay in host memory, and are mostly far smaller than
// their slots.
func IsCompressed(f *pipeline.Format) bool { return f.Kind == CompressedVideoKind }

// Uncompressed returns an error if the input is compressed video.
func Uncompressed(in pipeline.Input) error {
	if IsCompressed(&in.Format) {
		return in.Mismatch("pictures (put video.Decode before it)")
	}
	return nil
}

// OnHost returns an error if the input is in memory that the CPU cannot read.
func OnHost(in pipeline.Input) error {
	if in.Memory.OnDevice() {
		return in.Mismatch("host memory (put stages.ToHost before it)")
	}
	return nil
}

// CheckLength returns an error if a frame has fewer than size bytes.
func CheckLength(f pipeline.Frame, size int) error {
	if n := f.Data().Len(); n < size {
		return fmt.Errorf("frame %d has %d bytes, but its format needs %d", f.Sequence(), n, size)
	}
	return nil
}

// CheckAligned returns an error if a frame's address is not a multiple of align. A misaligned load would fault the
// kernel, and the whole CUDA context with it. Only a ring that wraps a user's own memory can be misaligned.
func CheckAligned(frame gpu.Span, align int) error {
	if frame.Addr()%uintptr(align) != 0 {
		return fmt.Errorf("the frame is at %#x, and a GPU needs it on a %d-byte boundary: change the ring's stride", frame.Addr(), align)
	}
	return nil
}
