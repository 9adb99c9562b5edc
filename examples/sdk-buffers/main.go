// Sdk-buffers uses a camera SDK's own buffers as a ring, so that frames enter a pipeline
// without a copy. The SDK, in sdk.go, is simulated.
//
//	go run ./examples/sdk-buffers
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/video"
)

// capture returns a source that sends that many frames from the camera. It takes over closing the camera.
func capture(cam *camera, frames int) pipeline.SourceFunc {
	return func(ctx context.Context, env *pipeline.Env) error {
		// For an address from C, or memory on a GPU, use gpu.Memory.Wrap. The ring calls cam.Close
		// when all its slots have been released, which may be after this function returns.
		layout := gpuring.Layout{Slots: cam.Buffers, SlotSize: cam.BufferBytes(), Stride: cam.BufferBytes()}
		ring, err := gpuring.Wrap(gpu.WrapBytes(cam.Memory), layout, cam.Close)
		if err != nil {
			cam.Close()
			return err
		}
		format, err := video.Layout{Width: cam.Width, Height: cam.Height, Stride: cam.Pitch, Pixels: video.Mono, Range: video.Full}.Format()
		if err != nil {
			ring.Close()
			return err
		}
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Ring: ring, Live: true})
		if err != nil {
			return err
		}

		// Give the camera only slots that we have claimed, so that it never overwrites a frame that a later stage is reading.
		queued := map[int]pipeline.Draft{}
		defer func() {
			cam.Stop()
			for _, d := range queued {
				d.Discard()
			}
		}()
		for frames > 0 && ctx.Err() == nil {
			for d, ok := out.TryClaim(); ok; d, ok = out.TryClaim() {
				queued[d.Slot()] = d
				cam.Queue(d.Slot())
			}
			buffer, exposed, ok := cam.Next()
			if !ok {
				env.Drop(pipeline.SourceOverrun, 1)
				continue
			}
			d := queued[buffer]
			delete(queued, buffer)
			d.SetCaptured(exposed)
			if err := d.Send(format.Size); err != nil {
				return err
			}
			frames--
		}
		return nil
	}
}

func run(ctx context.Context, w io.Writer) error {
	cam, err := openCamera()
	if err != nil {
		return err
	}
	p := pipeline.New("sdk-buffers")
	p.From(capture(cam, 8)).Named("camera").To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		data, buffer := f.Data().Bytes(), f.Data().Offset()/cam.BufferBytes()
		inPlace := &data[0] == &cam.Memory[buffer*cam.BufferBytes()]
		_, err := fmt.Fprintf(w, "frame %d: level %d, buffer %d, in the SDK's own memory: %t\n", f.Sequence(), data[0], buffer, inPlace)
		return err
	}))
	return p.Run(ctx)
}

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}
