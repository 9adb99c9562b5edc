package video

import (
	"context"
	"errors"
	"fmt"
	"image"
	"image/png"
	"os"
	"path/filepath"
	"sync"
	"time"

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
		env.Go(s.saveEverySecond)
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

func (s *snapshot) saveEverySecond(ctx context.Context) (err error) {
	for err == nil {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(time.Second):
			err = s.save()
		}
	}
	return err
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
	if err := replacePNG(s.path, picture); err != nil {
		return fmt.Errorf("write %s: %w", s.path, err)
	}
	return nil
}

// replacePNG writes beside the path and renames, so that a reader finds the old picture or the whole new one.
func replacePNG(path string, picture image.Image) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	temporary := filepath.Join(filepath.Dir(path), fmt.Sprintf(".%s.%d", filepath.Base(path), time.Now().UnixNano()))
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	encoder := png.Encoder{CompressionLevel: png.BestSpeed}
	if err = errors.Join(encoder.Encode(file, picture), file.Close()); err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		os.Remove(temporary)
	}
	return err
}
