package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

// openOutput returns the sink for an OUTPUT, or nil for none.
func (c *consumer) openOutput(path string) (pipeline.Sink, error) {
	if path == "" {
		return nil, nil
	}
	var extensions []string
	for _, out := range outputs {
		if hasExtension(path, out.extension) {
			sink, err := out.open(c, path)
			return &outputSink{consumer: c, sink: sink}, err
		}
		extensions = append(extensions, out.extension)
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
		o.sink = stages.WriteRaw(o.stream)
		if _, err := video.LayoutOf(env.Inputs()[0].Format); err == nil {
			o.sink = video.WriteY4M(o.stream)
		}
	}
	handler, err := o.sink.OpenSink(ctx, env)
	for ; err == nil && len(o.consumer.unplaced) > 0; o.consumer.unplaced = o.consumer.unplaced[1:] {
		err = o.consumer.unplaced[0]()
	}
	return handler, err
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

func writeY4M(c *consumer, path string) (pipeline.Sink, error) {
	f, err := c.create(path)
	return video.WriteY4M(f), err
}

func writeRaw(c *consumer, path string) (pipeline.Sink, error) {
	f, err := c.create(path)
	return stages.WriteRaw(f), err
}
