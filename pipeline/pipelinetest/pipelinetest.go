// Package pipelinetest unit-tests stages with no GPU and no server: it feeds frames to a stage in a
// real pipeline, and records what comes out.
//
//	in := pipelinetest.Feed(pipeline.Format{Size: 2}, []byte{1, 2}, []byte{3, 4})
//	out, err := pipelinetest.Run(t.Context(), in, myStage)
//	// out.Format, out.Payloads(), out.Frames[0].Captured, out.Dropped
//
// To run the same test on a GPU, set [Source.Memory].
package pipelinetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline"
)

// A Frame is a copy of a frame, in Go memory.
type Frame struct {
	Data     []byte
	Sequence uint64
	Captured time.Time // when feeding, the zero Time means now
	Flags    pipeline.Flags
	Metadata []byte

	NamedMetadata map[string][]byte
	// Parts holds the parts that are present, by name. When feeding, it is used instead of Data if it is not nil.
	Parts map[string][]byte
	Items []pipeline.Item // recorded, but not fed
}

// send fills a draft, and sends or discards it.
func (f Frame) send(d pipeline.Draft, format pipeline.Format) error {
	d.SetSequence(f.Sequence)
	d.SetFlags(f.Flags)
	if !f.Captured.IsZero() {
		d.SetCaptured(f.Captured)
	}
	err := errors.Join(gpu.Copy(d.Data(), gpu.WrapBytes(f.Data).Span()), d.SetMetadata(f.Metadata))
	for name, value := range f.NamedMetadata {
		err = errors.Join(err, d.SetNamedMetadata(name, value))
	}
	lengths := slices.Repeat([]int{pipeline.Absent}, len(format.Parts))
	for name, data := range f.Parts {
		err = errors.Join(err, gpu.Copy(d.Part(name), gpu.WrapBytes(data).Span()))
		lengths[format.PartIndex(name)] = len(data)
	}
	switch {
	case err != nil:
		d.Discard()
		return err
	case f.Parts != nil:
		return d.SendParts(lengths...)
	}
	return d.Send(len(f.Data))
}

func copyFrame(f pipeline.Frame) (Frame, error) {
	c := Frame{Data: make([]byte, f.Data().Len()), Sequence: f.Sequence(), Captured: f.Captured(), Flags: f.Flags(), Metadata: bytes.Clone(f.Metadata())}
	for name, value := range f.AllNamedMetadata() {
		if c.NamedMetadata == nil {
			c.NamedMetadata = map[string][]byte{}
		}
		c.NamedMetadata[name] = bytes.Clone(value)
	}
	for _, format := range f.Format().Parts {
		if c.Parts == nil {
			c.Parts = map[string][]byte{}
		}
		if part := f.Part(format.Name); part.Present {
			c.Parts[format.Name] = c.Data[part.Data.Offset()-f.Data().Offset():][:part.Data.Len()]
		}
	}
	for _, item := range f.Items() {
		c.Items = append(c.Items, item.Clone())
	}
	return c, gpu.Copy(gpu.WrapBytes(c.Data).Span(), f.Data())
}

// A Source is a source that sends the given frames, then ends. It may be used again, but by one
// pipeline at a time.
type Source struct {
	Format pipeline.Format
	Frames []Frame
	Memory gpu.Memory // where its ring is; by default on the host
	Slots  int        // the ring's depth; the default suits the frame size
	Live   bool       // only tells the next stages so; the source still waits for free slots

	returned chan struct{} // closed when every slot is back
}

// Feed returns an input of the payloads, numbered from 0. If the format has neither a size nor a
// shape, the longest payload sets its size.
func Feed(format pipeline.Format, payloads ...[]byte) *Source {
	in := &Source{Format: format}
	for i, data := range payloads {
		in.Frames = append(in.Frames, Frame{Data: data, Sequence: uint64(i)})
	}
	return in
}

// Name returns "feed".
func (*Source) Name() string { return "feed" }

// Produce sends the frames.
func (in *Source) Produce(ctx context.Context, env *pipeline.Env) error {
	out, err := in.open(env)
	if err != nil {
		return err
	}
	for _, f := range in.Frames {
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		if err := f.send(d, out.Format()); err != nil {
			return err
		}
	}
	return nil
}

// open creates the ring itself, so that it can tell when every slot has been released.
func (in *Source) open(env *pipeline.Env) (*pipeline.Output, error) {
	in.returned = nil
	format := in.Format
	if format.Size == 0 && len(format.Shape) == 0 {
		format.Size = max(format.Type.Size(), 1)
		for _, f := range in.Frames {
			format.Size = max(format.Size, len(f.Data))
		}
	}
	format, err := format.Complete()
	if err != nil {
		return nil, err
	}
	layout, err := gpuring.NewLayout(in.Slots, format.Size)
	if err != nil {
		return nil, err
	}
	buffer, err := in.Memory.Alloc(layout.Bytes())
	if err != nil {
		return nil, err
	}
	returned := make(chan struct{})
	ring, err := gpuring.Wrap(buffer, layout, func() {
		_ = buffer.Free() // it fails only with the device, which was reported
		close(returned)
	})
	if err != nil {
		return nil, errors.Join(err, buffer.Free())
	}
	in.returned = returned
	return env.NewOutput(pipeline.OutputConfig{Format: format, Ring: ring, Live: in.Live})
}

// A Recording is a sink that copies every frame, from any memory. Read it after the pipeline has run.
type Recording struct {
	Format  pipeline.Format   // the last one
	Formats []pipeline.Format // one for each time that the sink was opened
	Memory  gpu.Memory        // where the last frames were
	Frames  []Frame
	Dropped map[string]uint64 // by cause; set by Run and Join
}

// Name returns "record".
func (*Recording) Name() string { return "record" }

// OpenSink notes the format.
func (r *Recording) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	r.Format, r.Formats, r.Memory = in.Format, append(r.Formats, in.Format), in.Memory
	return func(_ context.Context, f pipeline.Frame) error {
		copied, err := copyFrame(f)
		r.Frames = append(r.Frames, copied)
		return err
	}, nil
}

// Payloads returns the data of each frame.
func (r *Recording) Payloads() [][]byte {
	payloads := make([][]byte, len(r.Frames))
	for i, f := range r.Frames {
		payloads[i] = f.Data
	}
	return payloads
}

// Run passes a source's frames through the processors, if any, and records the result. The
// recording is never nil: after an error it holds what came before.
//
// Run, Join and Into also fail if a stage retains a frame and never releases it, or claims a slot and neither sends
// nor discards it.
func Run(ctx context.Context, source pipeline.Source, processors ...pipeline.Processor) (*Recording, error) {
	p := pipeline.New("test")
	node := p.From(source)
	for _, processor := range processors {
		node = node.Then(processor)
	}
	return record(ctx, p, node, source)
}

// Join is Run for a processor with several inputs.
func Join(ctx context.Context, processor pipeline.Processor, sources ...pipeline.Source) (*Recording, error) {
	p := pipeline.New("test")
	var nodes []*pipeline.Node
	for _, source := range sources {
		nodes = append(nodes, p.From(source))
	}
	return record(ctx, p, p.Join(processor, nodes...), sources...)
}

// Into passes a source's frames to a sink.
func Into(ctx context.Context, source pipeline.Source, sink pipeline.Sink) error {
	p := pipeline.New("test")
	p.From(source).To(sink)
	return run(ctx, p, source)
}

func record(ctx context.Context, p *pipeline.Pipeline, last *pipeline.Node, sources ...pipeline.Source) (*Recording, error) {
	r := &Recording{}
	last.To(r)
	err := run(ctx, p, sources...)
	r.Dropped = p.Dropped()
	return r, err
}

// leakGrace allows time for the last releases of GPU frames, which happen on another goroutine.
const leakGrace = 5 * time.Second

func run(ctx context.Context, p *pipeline.Pipeline, sources ...pipeline.Source) error {
	err := p.Run(ctx)
	deadline := time.Now().Add(leakGrace)
	for i, source := range sources {
		if in, ok := source.(*Source); ok && in.returned != nil {
			select {
			case <-in.returned:
			case <-time.After(leakGrace):
				err = errors.Join(err, fmt.Errorf("a slot of input %d never came back: each Retain needs a Release, in Env.Defer at the latest", i))
			}
		}
	}
	for _, n := range p.Nodes() {
		for n.Stats().Retained > 0 && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
		stats := n.Stats()
		if stats.Retained > 0 {
			err = errors.Join(err, fmt.Errorf("%s still has %d frames retained", n.Name(), stats.Retained))
		}
		if stats.LeakedDrafts > 0 {
			err = errors.Join(err, fmt.Errorf("%s left %d drafts open: each Claim needs a Send or a Discard", n.Name(), stats.LeakedDrafts))
		}
	}
	return err
}
