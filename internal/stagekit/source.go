package stagekit

import (
	"errors"
	"fmt"
	"io"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
)

// ErrCannotLoop is the error of a source that has the Loop option and an input that it cannot read again.
var ErrCannotLoop = errors.New("cannot loop an input that cannot seek, such as a pipe or a socket: give a file")

// SourceOptions holds the options that every built-in source takes. The packages video, radar and capture
// embed it in their configuration, and set it with their InMemory, Slots, Frames and Loop functions.
type SourceOptions struct {
	Memory gpu.Memory // where the output ring is allocated
	Slots  int        // the depth of the output ring; 0 lets the pipeline choose
	Frames uint64     // how many frames to send; 0 means no limit
	Loop   bool       // whether to start again at the end of the input
}

// LimitReached reports whether a source that has sent this many frames must stop.
func (o *SourceOptions) LimitReached(sent uint64) bool { return o.Frames != 0 && sent >= o.Frames }

// RequireHostMemory returns an error if the ring is to be in memory that the CPU cannot write.
func (o *SourceOptions) RequireHostMemory() error {
	if o.Memory.OnDevice() {
		return fmt.Errorf("cannot read into %s memory: use pinned memory, and follow with stages.ToGPU", o.Memory)
	}
	return nil
}

// OutputConfig describes the source's output ring. Set recorded if the frames come from a recording.
func (o *SourceOptions) OutputConfig(format pipeline.Format, recorded bool) pipeline.OutputConfig {
	return pipeline.OutputConfig{Format: format, Memory: o.Memory, Slots: o.Slots, Recorded: recorded}
}

// Position returns the current offset in an input, and whether the input can seek.
func Position(input io.Reader) (offset int64, seekable bool) {
	s, ok := input.(io.Seeker)
	if !ok {
		return 0, false
	}
	offset, err := s.Seek(0, io.SeekCurrent)
	return offset, err == nil
}
