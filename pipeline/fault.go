package pipeline

import (
	"errors"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/gpu"
)

// attribute moves the blame for a kernel's fault from the stage that noticed it, which may be any on
// that GPU. It lists every stage with an unfinished kernel, and names the likeliest: the last whose
// kernel was free to run.
func (p *Pipeline) attribute(failure *StageError) *StageError {
	if !errors.Is(failure.Err, gpu.ErrFault) {
		return failure
	}
	culprit := failure.Stage
	var suspects []string
	for _, s := range p.stages {
		stream := s.stream.Load()
		if stream == nil {
			continue
		}
		if kernel, waiting := stream.Unfinished(); kernel != "" {
			if suspects = append(suspects, kernel+" in "+s.name); !waiting {
				culprit = s.name
			}
		}
	}
	if suspects == nil {
		return failure
	}
	return &StageError{culprit, fmt.Errorf("a kernel faulted (unfinished: %s; compute-sanitizer finds the line): %w", strings.Join(suspects, ", "), failure.Err)}
}
