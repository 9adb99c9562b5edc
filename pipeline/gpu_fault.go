package pipeline

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/driver/cuda"
)

// attribute moves the attributeTo for a kernel's fault from the stage that noticed it, which may be any on
// that GPU, to the one whose kernel was running. If several were, it names them all.
func (p *Pipeline) attribute(failure *StageError) *StageError {
	if !errors.Is(failure.Err, cuda.ErrKernel) {
		return failure
	}
	var running, unfinished []string
	for _, s := range p.stages {
		stream := s.stream.Load()
		if stream == nil {
			continue
		}
		if kernel, waiting := stream.Unfinished(); kernel != "" {
			if unfinished = append(unfinished, kernel+" in "+s.name); !waiting {
				running = append(running, s.name)
			}
		}
	}
	if unfinished == nil {
		return failure
	}
	return &StageError{
		cmp.Or(strings.Join(running, " or "), failure.Stage),
		fmt.Errorf("a kernel faulted (unfinished: %s; compute-sanitizer finds the line): %w", strings.Join(unfinished, ", "), failure.Err),
	}
}
