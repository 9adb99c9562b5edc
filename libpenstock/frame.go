package main

// #include "penstock.h"
import "C"

import (
	"context"
	"strings"
	"time"
	"unsafe"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/libpenstock/internal/bridge"
	"github.com/penstock-go/penstock/pipeline"
)

// firstFrameSize is the size of penstock_frame in the first release. A field after lease
// may be accessed only if struct_size covers it.
const firstFrameSize = unsafe.Offsetof(C.penstock_frame{}.lease) + 8

// ingestedField returns nil if the caller was compiled with a header that lacks the field.
func ingestedField(frame *C.penstock_frame) *C.int64_t {
	if uintptr(frame.struct_size) < unsafe.Offsetof(frame.ingested_ns)+8 {
		return nil
	}
	return &frame.ingested_ns
}

func checkFrame(frame *C.penstock_frame) error {
	if frame == nil {
		return errNull
	}
	if uintptr(frame.struct_size) < firstFrameSize {
		return config.Errorf("the frame's struct_size is %d: start it with PENSTOCK_FRAME_INIT", frame.struct_size)
	}
	return nil
}

func bytesOf[T C.char | C.uint8_t](field []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&field[0])), len(field))
}

func setText(field []C.char, text string) { field[copy(bytesOf(field[:len(field)-1]), text)] = 0 }

func textOf(field []C.char) string {
	text, _, _ := strings.Cut(string(bytesOf(field)), "\x00")
	return text
}

// describe fills in every field but the lease.
func describe(out *C.penstock_frame, f bridge.Frame) {
	a := f.Array()
	*(*uintptr)(unsafe.Pointer(&out.data)) = a.Addr
	out.gpu, out.ndim, out.packed = C.int32_t(a.GPU), C.int32_t(a.Rank), 0
	setText(out._type[:], string(a.Type))
	for i := range out.shape {
		out.shape[i], out.strides[i] = C.int64_t(a.Shape[i]), C.int64_t(a.Strides[i])
	}
	out.flags, out.sequence, out.captured_ns = C.uint32_t(f.Flags()), C.uint64_t(f.Sequence()), C.int64_t(f.Captured().UnixNano())
	if ingested := ingestedField(out); ingested != nil {
		*ingested = C.int64_t(f.Ingested().UnixNano())
	}
	out.traceparent[0] = 0
	if span := f.Trace(); span.IsValid() {
		carrier := propagation.MapCarrier{}
		propagation.TraceContext{}.Inject(trace.ContextWithSpanContext(context.Background(), span), carrier)
		setText(out.traceparent[:], carrier["traceparent"])
	}
	out.metadata_size = C.uint64_t(copy(bytesOf(out.metadata[:]), f.Metadata()))
	_, number := f.Format()
	out.size, out.format_number = C.uint64_t(f.Data().Len()), C.uint64_t(number)
}

// read converts a frame that the caller wants to send.
func read(in *C.penstock_frame) (a bridge.Array, h bridge.Header, err error) {
	if err := checkFrame(in); err != nil {
		return a, h, err
	}
	if in.ndim < 0 || in.ndim >= C.PENSTOCK_MAX_DIMENSIONS {
		return a, h, config.Errorf("%d dimensions: the limit is %d", in.ndim, C.PENSTOCK_MAX_DIMENSIONS-1)
	}
	if in.metadata_size > pipeline.MaxMetadata {
		return a, h, config.Errorf("%d bytes of metadata: the limit is %d", in.metadata_size, pipeline.MaxMetadata)
	}
	a = bridge.Array{Addr: *(*uintptr)(unsafe.Pointer(&in.data)), GPU: int(in.gpu), Type: pipeline.Type(textOf(in._type[:])), Rank: int(in.ndim)}
	for i := range a.Rank {
		a.Shape[i], a.Strides[i] = int(in.shape[i]), int(in.strides[i])
	}
	if in.packed != 0 {
		a.Strides = a.Packed()
	}
	h = bridge.Header{
		Sequence: uint64(in.sequence), Numbered: in.sequence != C.PENSTOCK_NEXT_SEQUENCE,
		Flags: pipeline.Flags(in.flags), Metadata: bytesOf(in.metadata[:])[:in.metadata_size],
	}
	var ingested int64
	if field := ingestedField(in); field != nil {
		ingested = int64(*field)
	}
	if ingested > 0 {
		h.Ingested = time.Unix(0, ingested)
	} else if ingested != 0 && ingested != C.PENSTOCK_NOW {
		return a, h, config.Errorf("ingested_ns is %d: give nanoseconds since 1970, PENSTOCK_NOW or 0", ingested)
	}
	h.IngestedNow = ingested == C.PENSTOCK_NOW
	if in.captured_ns != 0 || ingested != 0 {
		h.Captured = time.Unix(0, int64(in.captured_ns))
	}
	if text := textOf(in.traceparent[:]); text != "" {
		ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": text})
		h.Trace = trace.SpanContextFromContext(ctx)
		if !h.Trace.IsValid() {
			return a, h, config.Errorf("the traceparent %q is not of the form 00-TRACE-SPAN-FLAGS", text)
		}
	}
	return a, h, nil
}
