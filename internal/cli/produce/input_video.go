package produce

import (
	"cmp"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/video"
)

func openColourBars(p *producer) (pipeline.Source, error) {
	layout, err := video.ParseLayout(cmp.Or(p.videoLayout, "1920x1080:yuv420p:bt709:fps=60"))
	if err != nil {
		return nil, command.Usagef("--video-layout: %w", err)
	}
	options := p.videoOptions()
	if p.GPU != nil {
		options = append(options, video.InMemory(p.GPU.Memory()))
	}
	return video.Pattern(layout, options...), p.takesOnly("pattern:video", "video-layout")
}

func (p *producer) videoOptions() []video.SourceOption {
	options := []video.SourceOption{video.InMemory(p.sourceMemory()), video.Slots(p.slots), video.Frames(p.frames)}
	if p.loop {
		options = append(options, video.Loop())
	}
	return options
}

func openY4M(p *producer, path string) (pipeline.Source, error) {
	if endpoint.HasExtension(path, ".yuv", ".raw", ".rgb", ".uyvy", ".nv12", ".v210") {
		return nil, command.Usagef("%s does not say what it holds: add --video-layout, such as 1920x1080:uyvy, or --radar-cfg", path)
	}
	if err := p.takesOnly(path + ": Y4M gives its own frame size"); err != nil {
		return nil, err
	}
	f, err := p.openFile(path)
	if err != nil {
		return nil, err
	}
	return video.ReadY4M(f, p.videoOptions()...), nil
}

func openRawVideo(p *producer, path string) (pipeline.Source, error) {
	if endpoint.HasExtension(path, ".y4m") {
		return openY4M(p, path)
	}
	layout, err := video.ParseLayout(p.videoLayout)
	if err != nil {
		return nil, command.Usagef("--video-layout: %w", err)
	}
	if err := p.takesOnly("raw video", "video-layout"); err != nil {
		return nil, err
	}
	f, err := p.openFile(path)
	if err != nil {
		return nil, err
	}
	return video.ReadRaw(f, layout, p.videoOptions()...), nil
}
