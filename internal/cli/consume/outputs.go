package consume

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
	"github.com/penstock-go/penstock/stages/video"
)

// An output is one kind of file that the consumer writes.
type output struct {
	extensions []string
	help       string
	takes      []string // the kinds of frames; nil for any
	// open creates a sink for frames in host memory. It must open its files with c.create, or reserve them with c.Files.Reserve.
	open func(c *consumer, path string) (pipeline.Sink, error)
}

var outputs = []output{
	{[]string{".y4m"}, "Y4M video", []string{video.Kind}, toFile(video.WriteY4M)},
	{endpoint.SigMFExtensions, "a SigMF recording of IQ samples; out.sigmf is an archive", []string{radar.IQKind}, writeSigMF},
	{[]string{".npy"}, "a NumPy array, frames × shape; batches and IQ are joined along their first axis", nil, writeNPY},
	{[]string{".jsonl"}, "detections, a line for each frame", []string{radar.DetectionsKind}, toFile(radar.WriteJSONL)},
	{[]string{".png"}, "the newest picture or range-Doppler map, or a waterfall of spectra", []string{video.Kind, radar.MapKind, radar.SpectrumKind}, writePNG},
	{[]string{".raw", ".bin", ".yuv"}, "the frames' bytes, one after another; also .bin and .yuv", nil, toFile(stages.WriteRaw)},
}

func describeOutputs() (text string) {
	for _, out := range outputs {
		text += command.HelpLine("out"+out.extensions[0], out.help)
	}
	return text + command.HelpLine("-", "standard output: Y4M for YUV video, JSON lines for detections, else the frames' bytes")
}

// openOutput returns the sink for an OUTPUT, or nil for none.
func (c *consumer) openOutput(path string) (*outputSink, error) {
	if path == "" {
		return nil, nil
	}
	var extensions []string
	for _, out := range outputs {
		extensions = append(extensions, out.extensions[0])
		if !endpoint.HasExtension(path, out.extensions...) {
			continue
		}
		if kind := c.chain.Kind; kind != "" && out.takes != nil && !slices.Contains(out.takes, kind) {
			return nil, command.Usagef("%s takes %s frames, but --process gives %s frames: write them to %s", path, strings.Join(out.takes, " or "), kind, suitableFile(kind))
		}
		if c.chain.Kind == radar.DetectionsKind && out.takes == nil {
			return nil, command.Usagef("%s cannot say how many detections each frame has: write them to %s", path, suitableFile(c.chain.Kind))
		}
		sink, err := out.open(c, path)
		return &outputSink{files: &c.Files, sink: sink}, err
	}
	if info, err := os.Stat(path); path != "-" && (err != nil || info.Mode().IsRegular() || info.IsDir()) {
		return nil, command.Usagef("cannot tell what to write to %s: end its name with one of %s", path, strings.Join(extensions, " "))
	}
	f, err := c.create(path)
	return &outputSink{files: &c.Files, stream: f}, err
}

func suitableFile(kind string) string {
	if kind == radar.DetectionsKind {
		return "a .jsonl file"
	}
	return "a .npy file"
}

// An outputSink wraps an output's sink, and moves the new files into place after the first frame is written. So a run
// that gets no frame leaves an existing recording untouched.
type outputSink struct {
	files   *outfile.Set
	sink    pipeline.Sink
	stream  *os.File // a pipe or a device, for which the first frame's format chooses the sink
	written atomic.Bool
	writes  atomic.Uint64 // counts the start and the end of each write, so it is odd during a write
}

func (o *outputSink) Name() string { return "output" }

func (o *outputSink) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	if o.stream != nil && !o.written.Load() {
		o.sink = streamSink(o.stream, env.Inputs()[0].Format)
	}
	write, err := o.sink.OpenSink(ctx, env)
	return func(ctx context.Context, f pipeline.Frame) error {
		o.writes.Add(1)
		defer o.writes.Add(1)
		if o.written.Load() {
			return write(ctx, f)
		}
		if err := o.files.CheckReserved(); err != nil {
			return err
		}
		if err := write(ctx, f); err != nil {
			return err
		}
		o.written.Store(true)
		return o.files.Commit()
	}, err
}

// stuckAfter is how long a write to a pipe may block after the first signal. Docker sends SIGKILL ten seconds after
// SIGTERM, and the report must be written before that.
const stuckAfter = 5 * time.Second

var errStuck = fmt.Errorf("interrupted, and the output's reader took no frame for %v: the frames in flight were abandoned", stuckAfter)

// abandonIfStuck calls abandon if one write blocks for stuckAfter. It returns when ctx ends.
func (o *outputSink) abandonIfStuck(ctx context.Context, abandon context.CancelCauseFunc) {
	for ctx.Err() == nil {
		before := o.writes.Load()
		select {
		case <-time.After(stuckAfter):
			if before%2 == 1 && o.writes.Load() == before {
				abandon(errStuck)
			}
		case <-ctx.Done():
		}
	}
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

// create opens an output file, which is closed when the command ends. "-" is standard output.
func (c *consumer) create(path string) (*os.File, error) {
	if path == "-" && term.IsTerminal(int(os.Stdout.Fd())) {
		return nil, command.Usagef("the output is -, but standard output is a terminal: pipe the frames somewhere")
	}
	ctx, cancel := c.FIFOContext()
	defer cancel()
	f, err := c.Files.Create(ctx, path)
	if err == nil {
		info, _ := f.Stat() // if this fails, so will the first write
		c.piped = info != nil && info.Mode()&(os.ModeNamedPipe|os.ModeSocket) != 0
	}
	return f, err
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
	if endpoint.HasExtension(path, ".sigmf") {
		return radar.WriteSigMF(path), c.Files.Reserve(path)
	}
	base := strings.TrimSuffix(path, filepath.Ext(path))
	return radar.WriteSigMF(path), c.Files.Reserve(base+".sigmf-meta", base+".sigmf-data")
}

func writePNG(c *consumer, path string) (pipeline.Sink, error) {
	return &pngSink{path: path}, c.Files.Reserve(path)
}

// A pngSink draws a picture or a heat map, depending on the first frame's format.
type pngSink struct {
	path  string
	sink  pipeline.Sink
	drawn bool
}

func (s *pngSink) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	switch in := env.Inputs()[0]; {
	case s.drawn:
	case in.Format.Kind == video.Kind:
		s.sink = video.WritePNG(s.path)
	case in.Format.Kind == radar.MapKind || in.Format.Kind == radar.SpectrumKind:
		s.sink = radar.WritePNG(s.path)
	default:
		return nil, in.Mismatch("video, range-Doppler maps or spectra (for radar add --process range-doppler, and for IQ --process spectrum)")
	}
	draw, err := s.sink.OpenSink(ctx, env)
	return func(ctx context.Context, f pipeline.Frame) error {
		s.drawn = true
		return draw(ctx, f)
	}, err
}
