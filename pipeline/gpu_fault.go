package pipeline

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// attributeFault names the stage whose kernel faulted. CUDA reports a fault to whichever stage calls it next, so this
// looks for the stages that had a kernel running, and names them all.
func (p *Pipeline) attributeFault(failure *StageError) *StageError {
	if !errors.Is(failure.Err, cuda.ErrKernel) {
		return failure
	}
	var running, unfinished []string
	for _, s := range p.stages {
		for _, stream := range s.streams {
			if kernel, waiting := stream.Unfinished(); kernel != "" {
				if unfinished = append(unfinished, kernel+" in "+s.name); !waiting {
					running = append(running, s.name)
				}
			}
		}
	}
	running, unfinished = slices.Compact(running), slices.Compact(unfinished) // a stage's workers each have a stream
	if unfinished == nil {
		return failure
	}
	advice := "compute-sanitizer finds the line"
	if p.readOnlyOnGPU.Load() {
		advice += "; if it wrote to its input, " + readOnlyAdvice
	}
	return &StageError{
		cmp.Or(strings.Join(running, " or "), failure.Stage),
		fmt.Errorf("a kernel faulted (unfinished: %s; %s): %w", strings.Join(unfinished, ", "), advice, failure.Err),
	}
}
