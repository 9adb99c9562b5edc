package stages

import (
	"context"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// This file has what Batch and Align share.

// A copier copies a stage's input frames into its output slots. If any of them is on a GPU, it enqueues the copies on the
// stage's CUDA stream. Otherwise it copies synchronously.
type copier struct{ stream *gpu.Stream }

func (c copier) copy(dst, src gpu.Span) error {
	if c.stream == nil {
		return gpu.Copy(dst, src)
	}
	return c.stream.Copy(dst, src)
}

func newCopier(env *pipeline.Env, memory gpu.Memory) (c copier, err error) {
	onDevice := memory
	for _, in := range env.Inputs() {
		if in.Absent {
			continue
		}
		env.NoteCopy(in.Memory, memory)
		if !onDevice.OnDevice() {
			onDevice = in.Memory
		}
	}
	if onDevice.OnDevice() {
		c.stream, err = env.Stream(onDevice.Device())
	}
	return c, err
}

// startTimer returns a stopped timer. Each time that it fires, f runs on a goroutine of the stage, concurrently with the handler.
func startTimer(env *pipeline.Env, f func(context.Context) error) *time.Timer {
	timer := time.NewTimer(time.Hour)
	timer.Stop()
	stagekit.OnTick(env, timer.C, f)
	return timer
}
