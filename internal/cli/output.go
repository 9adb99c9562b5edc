package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
	"github.com/penstock-go/penstock/stages/video"
)

// openOutput returns the sink for an OUTPUT, or nil for none.
func (c *consumer) openOutput(path string) (pipeline.Sink, error) {
	if path == "" {
		return nil, nil
	}
	var extensions []string
	for _, out := range outputs {
		if extensions = append(extensions, out.extensions[0]); !hasExtension(path, out.extensions...) {
			continue
		}
		if kind := c.processedKind; kind != "" && out.takes != nil && !slices.Contains(out.takes, kind) {
			return nil, usageError("%s takes %s frames, but --process gives %s frames; a .npy file takes any", path, strings.Join(out.takes, " or "), kind)
		}
		sink, err := out.open(c, path)
		return &outputSink{consumer: c, sink: sink}, err
	}
	if info, err := os.Stat(path); path != "-" && (err != nil || info.Mode().IsRegular() || info.IsDir()) {
		return nil, usageError("cannot tell what to write to %s: end its name with one of %s", path, strings.Join(extensions, " "))
	}
	f, err := c.create(path)
	return &outputSink{consumer: c, stream: f}, err
}

// An outputSink puts the output's files in place once its sink has accepted the stream's format.
type outputSink struct {
	consumer *consumer
	sink     pipeline.Sink
	stream   *os.File // a pipe or a device, for which the first format chooses the sink
}

func (o *outputSink) Name() string { return "output" }

func (o *outputSink) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	if o.sink == nil {
		o.sink = streamSink(o.stream, env.Inputs()[0].Format)
	}
	handler, err := o.sink.OpenSink(ctx, env)
	for ; err == nil && len(o.consumer.unplaced) > 0; o.consumer.unplaced = o.consumer.unplaced[1:] {
		err = o.consumer.unplaced[0]()
	}
	return handler, err
}

func streamSink(w io.Writer, f pipeline.Format) pipeline.Sink {
	if l, err := video.LayoutOf(f); err == nil && l.Pixels != video.RGB24 && l.Pixels != video.BGR24 {
		return video.WriteY4M(w)
	}
	if f.Kind == radar.DetectionsKind {
		return radar.WriteJSONL(w)
	}
	return stages.WriteRaw(w)
}

// create opens an output file until the command ends. "-" is standard output.
//
// Until the stream's format has been accepted, a file that exists keeps its contents, and one that
// this made is removed again if the command ends. So a run that gets no frames loses nothing.
func (c *consumer) create(path string) (*os.File, error) {
	if path == "-" {
		if term.IsTerminal(int(os.Stdout.Fd())) {
			return nil, usageError("the output is -, but standard output is a terminal: pipe the frames somewhere")
		}
		return os.Stdout, nil
	}
	const flags = os.O_RDWR | os.O_CREATE | os.O_EXCL
	info, err := os.Stat(path)
	var f *os.File
	var remove string
	place := func() error { return nil }
	switch {
	case errors.Is(err, fs.ErrNotExist):
		f, err = os.OpenFile(path, flags, 0o666)
		remove = path
	case err != nil:
	case !info.Mode().IsRegular():
		f, err = os.OpenFile(path, os.O_WRONLY, 0)
	case !c.overwrite:
		return nil, usageError("%s exists: add --overwrite to replace it", path)
	default:
		f, remove, place, err = replacement(path, info)
	}
	if err != nil {
		return nil, fmt.Errorf("create the output: %w", err)
	}
	c.unplaced = append(c.unplaced, func() error {
		err := place()
		if err == nil {
			remove = ""
		}
		return err
	})
	c.onClose(func() error {
		if remove != "" {
			defer os.Remove(remove)
		}
		return f.Close()
	})
	return f, nil
}

// replacement makes a file beside an existing one, and returns the function that puts it in its place.
func replacement(path string, info fs.FileInfo) (f *os.File, temporary string, place func() error, err error) {
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return nil, "", nil, err
	}
	if f, err = os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".new*"); err != nil {
		return nil, "", nil, err
	}
	_ = f.Chmod(info.Mode().Perm()) // some file systems have no modes
	return f, f.Name(), func() error { return os.Rename(f.Name(), path) }, nil
}

// reserve checks, for a sink that makes its own files, that it may and can.
func (c *consumer) reserve(paths ...string) error {
	for _, path := range paths {
		switch info, err := os.Stat(path); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return fmt.Errorf("create the output: %w", err)
		case !info.Mode().IsRegular():
			return usageError("%s must be a regular file", path)
		case !c.overwrite:
			return usageError("%s exists: add --overwrite to replace it", path)
		}
	}
	probe, err := os.CreateTemp(filepath.Dir(paths[0]), ".penstock")
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	if err != nil {
		return fmt.Errorf("create the output %s: %w", paths[0], err)
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

func toFile(write func(io.Writer) pipeline.Sink) func(*consumer, string) (pipeline.Sink, error) {
	return func(c *consumer, path string) (pipeline.Sink, error) {
		f, err := c.create(path)
		return write(f), err
	}
}

func writeNPY(c *consumer, path string) (pipeline.Sink, error) {
	f, err := c.create(path)
	return stages.WriteNPY(f), err
}

func writeSigMF(c *consumer, path string) (pipeline.Sink, error) {
	if hasExtension(path, ".sigmf") {
		return radar.WriteSigMF(path), c.reserve(path)
	}
	base := strings.TrimSuffix(path, filepath.Ext(path))
	return radar.WriteSigMF(path), c.reserve(base+".sigmf-meta", base+".sigmf-data")
}

func writePNG(c *consumer, path string) (pipeline.Sink, error) {
	return &pngSink{path: path}, c.reserve(path)
}

// A pngSink draws a picture or a heat map, as the first format says.
type pngSink struct {
	path string
	sink pipeline.Sink
}

func (s *pngSink) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	switch in := env.Inputs()[0]; {
	case s.sink != nil:
	case in.Format.Kind == video.Kind:
		s.sink = video.WritePNG(s.path)
	case in.Format.Kind == radar.MapKind || in.Format.Kind == radar.SpectrumKind:
		s.sink = radar.WritePNG(s.path)
	default:
		return nil, in.Mismatch("video, range-Doppler maps or spectra (for radar add --process range-doppler, and for IQ --process spectrum)")
	}
	return s.sink.OpenSink(ctx, env)
}
