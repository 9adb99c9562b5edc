package stagekit

import (
	"context"
	"io"
	"sync"

	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/pipeline"
)

// An Image is the state of a sink that draws frames. [WriteSnapshots] never calls its two methods at the same time.
type Image interface {
	Add(pipeline.Frame)
	// Snapshot returns a function that encodes the image as it is now. That function runs while more frames are added.
	Snapshot() (encode func(io.Writer) error)
}

// WriteSnapshots returns a sink's handler, which adds each frame to an image. The file at path is replaced after the
// first frame, then once a second, and when the stage closes. A frame of fewer than frameBytes is an error.
func WriteSnapshots(env *pipeline.Env, path string, frameBytes int, image Image) pipeline.Handler {
	var mu sync.Mutex // guards image and changed
	var changed, started bool
	save := func() error {
		mu.Lock()
		if !changed {
			mu.Unlock()
			return nil
		}
		encode := image.Snapshot()
		changed = false
		mu.Unlock()
		return outfile.Replace(path, encode)
	}
	env.Defer(save)
	return func(_ context.Context, f pipeline.Frame) error {
		if err := CheckLength(f, frameBytes); err != nil {
			return err
		}
		mu.Lock()
		image.Add(f)
		changed = true
		mu.Unlock()
		if started {
			return nil
		}
		started = true
		defer EverySecond(env, save) // after the first save, so that two saves never overlap
		return save()
	}
}
