package pipelinetest_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

var invert = pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
	return func(ctx context.Context, f pipeline.Frame) error {
		d, err := out.Claim(ctx)
		if err != nil {
			return err
		}
		dst := d.Data().Bytes()
		for i, b := range f.Data().Bytes() {
			dst[i] = ^b
		}
		return d.Send(f.Data().Len())
	}, err
})

func Example() {
	in := pipelinetest.Feed(pipeline.Format{}, []byte{0, 1}, []byte{255})
	out, err := pipelinetest.Run(context.Background(), in, invert)
	fmt.Println(out.Format, out.Payloads(), err)
	// Output: uint8[2] [[255 254] [0]] <nil>
}

func TestFramesCrossAnyMemoryUnchanged(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		for _, memory := range []gpu.Memory{gpu.Host, d.Pinned(), d.Memory()} {
			in := &pipelinetest.Source{Memory: memory, Slots: 1, Frames: []pipelinetest.Frame{
				{Data: []byte("one"), Sequence: 7, Captured: time.Unix(1, 2), Flags: pipeline.Incomplete, Metadata: []byte("m")},
				{Data: []byte("three"), Sequence: 9, Captured: time.Unix(3, 4)},
			}}
			out, err := pipelinetest.Run(t.Context(), in)
			if err != nil || out.Memory != memory || !reflect.DeepEqual(out.Frames, in.Frames) {
				t.Errorf("%s: got %v in %s, %v", memory, out.Frames, out.Memory, err)
			}
		}
	})
}

func TestJoinFeedsEveryInput(t *testing.T) {
	out, err := pipelinetest.Join(t.Context(), invert,
		pipelinetest.Feed(pipeline.Format{}, []byte{1}), pipelinetest.Feed(pipeline.Format{}, []byte{2}))
	if err != nil || len(out.Frames) != 2 || out.Frames[0].Data[0]^out.Frames[1].Data[0] != 3 {
		t.Errorf("got %v, %v", out.Payloads(), err)
	}
}

func TestASinksErrorIsReturned(t *testing.T) {
	want := errors.New("no")
	sink := pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return want })
	if err := pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{}, []byte{1}), sink); !errors.Is(err, want) {
		t.Errorf("got %v", err)
	}
}

func TestALeakedFrameIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var kept pipeline.Frame
		sink := pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error { kept = f.Retain(); return nil })
		err := pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{}, []byte{1}), sink)
		if err == nil || !strings.Contains(err.Error(), "never came back") {
			t.Errorf("got %v", err)
		}
		kept.Release(nil)
	})
}
