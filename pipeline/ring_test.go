package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline"
)

// sendFilled sends a whole draft in which every byte is the draft's length.
func sendFilled(ctx context.Context, out *pipeline.Output) error {
	d, err := out.Claim(ctx)
	if err != nil {
		return err
	}
	data := d.Data().Bytes()
	for i := range data {
		data[i] = byte(len(data))
	}
	return d.Send(len(data))
}

// outputs is a source that makes each output in turn, and sends one frame on it.
func outputs(configs ...pipeline.OutputConfig) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for _, c := range configs {
			out, err := env.NewOutput(c)
			if err != nil {
				return err
			}
			if err := sendFilled(ctx, out); err != nil {
				return err
			}
		}
		return nil
	})
}

func sized(size, slots int) pipeline.OutputConfig {
	return pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Slots: slots}
}

var copier = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	out, err := env.NewOutput(pipeline.OutputConfig{Format: in.Format, Slots: in.Slots})
	return func(ctx context.Context, _ pipeline.Frame) error { return sendFilled(ctx, out) }, err
})

func TestRingIsKeptWhileTheFormatFits(t *testing.T) {
	for _, copied := range []bool{false, true} {
		var buffers []*gpu.Buffer
		var rings []int
		var held []pipeline.Frame
		p := pipeline.New("p")
		last := p.From(outputs(sized(8, 4), sized(3, 4), sized(8, 4), sized(9, 4), sized(9, 5)))
		if copied {
			last = last.Then(copier)
		}
		last.To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			buffers = append(buffers, env.Inputs()[0].Buffer)
			rings = append(rings, slices.Index(buffers, env.Inputs()[0].Buffer))
			return func(_ context.Context, f pipeline.Frame) error {
				held = append(held, f.Retain())
				return nil
			}, nil
		}))
		if err := p.Run(t.Context()); err != nil || !slices.Equal(rings, []int{0, 0, 0, 3, 4}) {
			t.Fatalf("the formats used the rings %v: %v", rings, err)
		}
		for i, size := range []int{8, 3, 8, 9, 9} {
			if got := held[i].Data().Bytes(); !slices.Equal(got, slices.Repeat([]byte{byte(size)}, size)) {
				t.Errorf("retained frame %d holds %v", i, got)
			}
			held[i].Release(nil)
		}
	}
}

func TestReplacedOutputClaimsNothing(t *testing.T) {
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		old, _ := env.NewOutput(sized(1, 1))
		_, err := env.NewOutput(sized(1, 1))
		_, claimErr := old.Claim(ctx)
		if _, ok := old.TryClaim(); ok || claimErr == nil || old.SetFormat(old.Format()) == nil {
			t.Error("a replaced output is still usable")
		}
		return err
	})).To(ignore)
	if err := p.Run(t.Context()); err != nil {
		t.Fatal(err)
	}
}

// callersRing returns a ring of four 8-byte slots, and a flag that is set when it may be freed.
func callersRing(t *testing.T) (*gpuring.Ring, *atomic.Bool) {
	layout, _ := gpuring.NewLayout(4, 8)
	buffer, err := gpu.Memory{}.Alloc(layout.Bytes())
	if err != nil {
		t.Fatal(err)
	}
	freed := new(atomic.Bool)
	ring, err := gpuring.Wrap(buffer, layout, func() { freed.Store(buffer.Free() == nil) })
	if err != nil {
		t.Fatal(err)
	}
	return ring, freed
}

func TestSetFormatTravelsInLine(t *testing.T) {
	ring, freed := callersRing(t)
	var events []string
	taken, sent := 0, make(chan struct{})
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		defer close(sent)
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 2}, Ring: ring, OnTake: func(pipeline.Frame) { taken++ }})
		if err != nil {
			return err
		}
		if out.SetFormat(pipeline.Format{Size: 9}) == nil || out.SetFormat(pipeline.Format{}) == nil {
			t.Error("a format that is too large, or empty, was accepted")
		}
		first, _ := out.Claim(ctx)
		second, _ := out.Claim(ctx)
		err = errors.Join(first.Send(2), out.SetFormat(pipeline.Format{Size: 8}))
		second.SetIngested(time.Unix(0, 77))
		second.SetArrival(1, pipeline.ClockSkew{}, nil)
		return errors.Join(err, second.Send(8))
	})).To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
		events = append(events, fmt.Sprint("open ", env.Inputs()[0].Format.Size))
		return func(_ context.Context, f pipeline.Frame) error {
			<-sent // so SetFormat cannot have waited for this stage
			events = append(events, fmt.Sprint(f.Origin().Source.Name(), " ", f.Data().Len(), f.Ingested().UnixNano() == 77))
			return nil
		}, nil
	}))
	want := []string{"open 2", "source 2 false", "open 8", "source 8 true"}
	if err := p.Run(t.Context()); err != nil || !slices.Equal(events, want) || taken != 2 || !freed.Load() {
		t.Errorf("%q, %d taken, freed %v: %v", events, taken, freed.Load(), err)
	}
}

func TestSetFormatBesideClaimsUntilAStageRefuses(t *testing.T) {
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(sized(200, 4))
		if err != nil {
			return err
		}
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() {
			for out.Flush(ctx) == nil && ctx.Err() == nil {
				if d, ok := out.TryClaim(); ok {
					d.Discard()
				}
			}
		})
		for size := 199; size > 0 && err == nil; size-- {
			if err = out.SetFormat(pipeline.Format{Size: size}); err == nil {
				err = sendFilled(ctx, out)
			}
		}
		return err
	})).Then(copier).To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
		in := env.Inputs()[0]
		if in.Format.Size == 50 {
			return nil, in.Mismatch("more")
		}
		return func(_ context.Context, f pipeline.Frame) error {
			if f.Data().Len() != in.Format.Size {
				t.Errorf("a frame of %d bytes came in %s", f.Data().Len(), in.Format)
			}
			return nil
		}, nil
	})).Named("picky")
	if err := p.Run(t.Context()); !strings.HasPrefix(fmt.Sprint(err), "picky: needs more") {
		t.Error(err)
	}
}

func TestRetainedInputOutlivesRun(t *testing.T) {
	ring, freed := callersRing(t)
	var release func()
	p := pipeline.New("p")
	p.From(outputs(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Ring: ring})).
		To(sinkOpener(func(env *pipeline.Env) (pipeline.Handler, error) {
			release = env.Inputs()[0].Retain()
			return pipeline.Handler(ignore), nil
		}))
	if err := p.Run(t.Context()); err != nil || freed.Load() {
		t.Fatalf("freed %v: %v", freed.Load(), err)
	}
	release()
	if !freed.Load() {
		t.Error("the buffer outlived its release")
	}
}

// BenchmarkReopen changes the format before each frame, through a processor to a sink.
func BenchmarkReopen(b *testing.B) {
	p := pipeline.New("p")
	p.From(outputs(slices.Repeat([]pipeline.OutputConfig{sized(64, 0)}, b.N)...)).Then(copier).To(ignore)
	b.ResetTimer()
	if err := p.Run(b.Context()); err != nil {
		b.Fatal(err)
	}
}

func TestAnArrivalDoesNotKeepTheTimesOfTheSlotsLastFrame(t *testing.T) {
	var times [][3]int64
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(sized(1, 1))
		for at := int64(100); at <= 200 && err == nil; at += 100 {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err != nil {
				break
			}
			if at == 100 {
				d.SetCaptured(time.Unix(0, 7))
			}
			d.SetArrival(at, pipeline.ClockSkew{}, nil)
			err = d.Send(1)
		}
		return err
	})).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		times = append(times, [3]int64{f.Captured().UnixNano(), f.Ingested().UnixNano(), f.Origin().Sent})
		return nil
	}))
	if err := p.Run(t.Context()); err != nil || !slices.Equal(times, [][3]int64{{7, 100, 100}, {200, 200, 200}}) {
		t.Errorf("captured, ingested and sent at %v: %v", times, err)
	}
}
