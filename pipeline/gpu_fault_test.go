package pipeline_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
)

func TestKernelFaultNamesTheStage(t *testing.T) {
	for _, flatOut := range []bool{false, true} {
		kernelFault(t, cudatest.Install(t).Device(t), flatOut)
	}
}

// A fault spoils the GPU for its process, so the test runs in one of its own.
func TestGPUKernelFaultNamesTheStage(t *testing.T) {
	const variable = "PENSTOCK_TEST_MAY_FAULT"
	d := cudatest.Real(t)
	if pace := os.Getenv(variable); pace != "" {
		kernelFault(t, d, pace == "flat-out")
		return
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for _, pace := range []string{"one-by-one", "flat-out"} {
		child := exec.Command(self, "-test.run=^"+t.Name()+"$", "-test.v", "-test.timeout=30s")
		child.Env = append(os.Environ(), variable+"="+pace)
		out, err := child.CombinedOutput()
		if t.Logf("%s", out); err != nil {
			t.Error(err)
		}
	}
}

// kernelFault runs three stages that each launch a kernel per frame. The middle one's 50th faults.
// Flat out, the others' kernels may be running too. Else each stage waits for its own.
func kernelFault(t *testing.T, d *gpu.Device, flatOut bool) {
	store := cudatest.Load(t, d, "test_store")
	open := func(env *pipeline.Env, faultAt int) (func(context.Context) error, error) {
		stream, err := env.Stream(d)
		if err != nil {
			return nil, err
		}
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: d.Memory(), Slots: 4})
		return func(ctx context.Context) error {
			draft, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			pointer := gpu.Pointer(draft.Data())
			if faultAt--; faultAt == 0 {
				pointer = gpu.Int64(8)
			}
			err = stream.Launch(store, gpu.Grid{}, pointer, gpu.Int64(1))
			if flatOut {
				return errors.Join(err, draft.Send(8))
			}
			return errors.Join(err, stream.Sync(ctx), draft.Send(8), out.Flush(ctx))
		}, err
	}
	processor := func(faultAt int) pipeline.Processor {
		return pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			step, err := open(env, faultAt)
			return func(ctx context.Context, _ pipeline.Frame) error { return step(ctx) }, err
		})
	}
	p := pipeline.New("p")
	p.From(pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		step, err := open(env, -1)
		for err == nil {
			err = step(ctx)
		}
		return err
	})).Named("before").Then(processor(50)).Named("guilty").Then(processor(-1)).Named("after").To(ignore)
	err := p.Run(t.Context())
	if t.Log(err); !errors.Is(err, gpu.ErrFault) || !strings.Contains(err.Error(), "test_store in guilty") {
		t.Fatalf("the error does not name the stage: %v", err)
	}
	if failure, _ := errors.AsType[*pipeline.StageError](err); !flatOut && failure.Stage != "guilty" {
		t.Errorf("it blames %s", failure.Stage)
	}
}
