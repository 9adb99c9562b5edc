// Sdk-buffers makes a ring of the buffers that a camera's SDK owns, so that frames enter a pipeline
// with no copy. The SDK, in sdk.go, is simulated.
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

// capture returns a source of the camera's next frames. It closes the camera.
func capture(cam *camera, frames int) pipeline.SourceFunc {
	return func(ctx context.Context, env *pipeline.Env) error {
		// For an address from C, or memory on a GPU, use gpu.Memory.Wrap. The camera is closed only when
		// the last of its buffers has come back, which may be after this function returns.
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

		// A slot is the camera's from its claim until it is sent, so it is never written while it is read.
		lent := map[int]pipeline.Draft{}
		defer func() {
			cam.Stop()
			for _, d := range lent {
				d.Discard()
			}
		}()
		for frames > 0 && ctx.Err() == nil {
			for d, ok := out.TryClaim(); ok; d, ok = out.TryClaim() {
				lent[d.Slot()] = d
				cam.Queue(d.Slot())
			}
			buffer, exposed, ok := cam.Next()
			if !ok {
				env.Drop(pipeline.SourceOverrun, 1)
				continue
			}
			d := lent[buffer]
			delete(lent, buffer)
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
