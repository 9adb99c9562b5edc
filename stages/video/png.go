package video

import (
	"context"
	"image"
	"image/png"
	"io"
	"sync"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/pipeline"
)

// WritePNG returns a sink that keeps the newest frame, of any layout in host or pinned memory, as an
// 8-bit picture, converted as by [RGB].
//
// The file is replaced whole after the first frame, every second, and at the end, so that it can be
// watched, and opens after a kill. Frames do not wait for the encoder.
func WritePNG(path string) pipeline.Sink { return pngWriter(path) }

type pngWriter string

func (pngWriter) Name() string { return "write-png" }

func (path pngWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	l, err := hostLayout(in)
	if err != nil {
		return nil, err
	}
	if _, err := (Layout{Width: l.Width, Height: l.Height, Pixels: RGB24}).complete(); err != nil {
		return nil, err
	}
	s := &snapshot{path: string(path), converter: newConverter(newPlan(l, l.Width, l.Height, toPacked))}
	env.Defer(s.save)
	first := true
	return func(_ context.Context, f pipeline.Frame) error {
		if err := checkLength(f, s.size); err != nil {
			return err
		}
		s.mu.Lock()
		s.newest = append(s.newest[:0], f.Data().Bytes()[:s.size]...)
		s.mu.Unlock()
		if !first {
			return nil
		}
		first = false
		err := s.save()
		env.Go(func(ctx context.Context) error { return stagekit.EverySecond(ctx, s.save) })
		return err
	}, nil
}

// A snapshot is saved by one goroutine at a time.
type snapshot struct {
	*converter
	path   string
	saving []byte

	mu     sync.Mutex
	newest []byte // empty once it has been taken
}

func (s *snapshot) save() error {
	s.mu.Lock()
	s.saving, s.newest = s.newest, s.saving[:0]
	s.mu.Unlock()
	if len(s.saving) == 0 {
		return nil
	}
	picture := image.NewRGBA(image.Rect(0, 0, s.width, s.height))
	pix := picture.Pix
	s.convert(pix, s.saving)
	for i := s.width*s.height - 1; i >= 0; i-- { // from the end, so that three bytes become four in place
		pix[4*i], pix[4*i+1], pix[4*i+2], pix[4*i+3] = pix[3*i], pix[3*i+1], pix[3*i+2], 255
	}
	encoder := png.Encoder{CompressionLevel: png.BestSpeed}
	return outfile.Replace(s.path, func(w io.Writer) error { return encoder.Encode(w, picture) })
}
