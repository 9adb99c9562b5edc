package pipeline

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
)

// This file explains a write to a frame that is mapped read-only, which would otherwise be a bare crash.

const readOnlyAdvice = "the frames of a shared ring are read-only, so write to an output's slot, or do not share the ring"

// guardWrites returns the handler as it is, unless one of the inputs may have read-only frames. A write to one from the
// handler's goroutine is then the stage's error.
func (s *stage) guardWrites(inputs []Input, handler Handler) Handler {
	if !slices.ContainsFunc(inputs, func(in Input) bool { return in.Set || in.Buffer.ReadOnly() }) {
		return handler
	}
	return func(ctx context.Context, f Frame) (err error) {
		buffer := f.Data().Buffer()
		if !buffer.ReadOnly() {
			return handler(ctx, f)
		}
		if buffer.Memory().OnDevice() {
			if seen := &s.pipeline.readOnlyOnGPU; !seen.Load() {
				seen.Store(true) // for attributeFault
			}
			return handler(ctx, f)
		}
		start := buffer.Span().Addr()
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			r := recover()
			if fault, ok := r.(interface{ Addr() uintptr }); ok && fault.Addr()-start < uintptr(buffer.Len()) {
				err = fmt.Errorf("it wrote to its input: %s\n\n%s", readOnlyAdvice, debug.Stack())
			} else if r != nil {
				err = panicError(r)
			}
		}()
		return handler(ctx, f)
	}
}
