package cli

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

// openFile opens an input until the command ends. "-" is standard input.
func (p *producer) openFile(path string) (*os.File, error) {
	if path == "-" {
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, usageError("the input is -, but standard input is a terminal: pipe the frames in")
		}
		return os.Stdin, nil
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	p.onClose(f.Close)
	if info, err := f.Stat(); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a folder: name a file in it", path)
	}
	return f, nil
}

func isPattern(arg string) bool { return strings.EqualFold(arg, "pattern") }

func openPattern(p *producer, _ string) (pipeline.Source, error) {
	c := stages.PatternConfig{
		FrameBytes: cmp.Or(p.frameBytes, 1<<20), Frames: p.frames, First: p.firstSequence, Slots: p.slots, Verifiable: p.verify,
	}
	if p.gpu != nil {
		c.Memory = p.gpu.Memory()
	}
	p.endless = true
	return stages.Pattern(c), nil
}

func (p *producer) videoOptions() []video.SourceOption {
	options := []video.SourceOption{video.InMemory(p.sourceMemory()), video.Slots(p.slots), video.Frames(p.frames)}
	if p.loop {
		options = append(options, video.Loop())
	}
	return options
}

func openY4M(p *producer, path string) (pipeline.Source, error) {
	if p.frameBytes != 0 {
		return nil, usageError("--frame-bytes does not apply to %s: Y4M gives its own frame size", path)
	}
	f, err := p.openFile(path)
	if err != nil {
		return nil, err
	}
	return video.ReadY4M(f, p.videoOptions()...), nil
}
