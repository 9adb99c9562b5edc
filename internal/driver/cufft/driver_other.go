//go:build !linux || !cgo

package cufft

import "github.com/penstock-go/penstock/gpu"

func newPlan(stream *gpu.Stream, _ gpu.Span, _ Shape) (Plan, error) {
	return nil, missing(stream.Device().Info().Driver, "this build cannot load it: build on Linux with cgo")
}
