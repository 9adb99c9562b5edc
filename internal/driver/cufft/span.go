package cufft

import (
	"fmt"

	"github.com/penstock-go/penstock/gpu"
)

// NewPlan is [PlanFor] for a stream and a span of package gpu.
func NewPlan(stream *gpu.Stream, data gpu.Span, s Shape) (Plan, error) {
	d := stream.Device()
	if data.Len() < s.Bytes() || data.Memory() != d.Memory() {
		return nil, fmt.Errorf("cuFFT: %d bytes of %s memory do not hold %d transforms of %d×%d on %s", data.Len(), data.Memory(), s.Batch, s.Rows, s.Columns, d)
	}
	return PlanFor(Target{Driver: d.Info().Driver, Context: d.Handle(), Stream: stream.Handle(), Data: data.Addr()}, s)
}
