package produce

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
	"github.com/penstock-go/penstock/stages/video"
)

const inputsHelp = `INPUT is one of:
  clip.y4m, -            Y4M video, from a file or standard input
  clip.yuv, -            raw video, with --video-layout
  adc_data.bin, -        a TI radar recording, with --radar-cfg
  rec.sigmf-meta         a SigMF recording, or a .sigmf archive
  pattern[:video|:radar] test bytes, colour bars, or a simulated radar with moving targets
  x.pcap, -              a sensor's packets in a pcap or pcapng capture, with --protocol
  camera.sdp             the live RTP video that an SDP file describes
  udp://ADDR:PORT        a live sensor, with --protocol; ADDR is a local address, a multicast group or empty
`

// openInput returns the source for an INPUT. Every source must obey --frames, --slots and --loop, and put its frames in
// p.sourceMemory() or on p.GPU.
func (p *producer) openInput(arg string) (pipeline.Source, error) {
	p.liveSensor = isUDP(arg) || endpoint.HasExtension(arg, ".sdp")
	switch {
	case p.liveSensor || p.isPacketCapture(arg):
		return p.openSensor(arg)
	case isPattern(arg):
		return p.openPattern(arg)
	case endpoint.HasExtension(arg, endpoint.SigMFExtensions...):
		return radar.ReadSigMF(arg, p.radarOptions()...), p.takesOnly("a SigMF recording", "frame-bytes")
	case p.radarCfg != "" && !endpoint.HasExtension(arg, ".y4m"):
		return p.openADC(arg)
	case p.videoLayout != "" && !endpoint.HasExtension(arg, ".y4m"):
		return p.openRawVideo(arg)
	case endpoint.HasExtension(arg, ".bin", ".yuv", ".raw", ".rgb", ".uyvy", ".nv12", ".v210"):
		return nil, command.Usagef("%s does not say what it holds: for video add --video-layout, such as 1920x1080:uyvy, and for a radar add --radar-cfg with the .cfg that it ran", arg)
	}
	if err := p.takesOnly(arg + ": Y4M gives its own frame size"); err != nil {
		return nil, err
	}
	f, err := p.openFile(arg)
	return video.ReadY4M(f, p.videoOptions()...), err
}

// sourceMemory is the memory for an input whose frames the CPU writes.
func (p *producer) sourceMemory() gpu.Memory {
	if p.GPU == nil {
		return gpu.Host
	}
	return p.GPU.Pinned()
}

// openFile opens an input, and closes it when the command ends. "-" is standard input.
func (p *producer) openFile(path string) (*os.File, error) {
	if path == "-" {
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, command.Usagef("the input is -, but standard input is a terminal: pipe the frames in")
		}
		return os.Stdin, nil
	}
	ctx, cancel := p.FIFOContext()
	defer cancel()
	f, err := interrupt.Open(ctx, path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	p.OnClose(f.Close)
	if info, err := f.Stat(); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a folder: name a file in it", path)
	}
	return f, nil
}

func isPattern(arg string) bool {
	name, _, _ := strings.Cut(arg, ":")
	return strings.EqualFold(name, "pattern")
}

func (p *producer) openPattern(arg string) (pipeline.Source, error) {
	memory := p.GPU.Memory() // a kernel draws the bytes or the bars, if there is a GPU
	switch strings.ToLower(arg) {
	case "pattern":
		return stages.Pattern(stages.PatternConfig{
			FrameBytes: cmp.Or(p.frameBytes, 1<<20), Frames: p.frames, First: p.firstSequence, Slots: p.slots, Verifiable: p.verify, Memory: memory,
		}), p.takesOnly("the pattern of test bytes", "frame-bytes")
	case "pattern:video":
		layout, err := parseLayout(cmp.Or(p.videoLayout, "1920x1080:yuv420p:bt709:fps=60"))
		return video.Pattern(layout, append(p.videoOptions(), video.InMemory(memory))...), cmp.Or(err, p.takesOnly("pattern:video", "video-layout"))
	case "pattern:radar":
		return p.openRadarScene()
	}
	return nil, command.Usagef("there is no %s: choose pattern, pattern:video or pattern:radar", arg)
}

func (p *producer) openRawVideo(path string) (pipeline.Source, error) {
	layout, err := parseLayout(p.videoLayout)
	if err := cmp.Or(err, p.takesOnly("raw video", "video-layout")); err != nil {
		return nil, err
	}
	f, err := p.openFile(path)
	return video.ReadRaw(f, layout, p.videoOptions()...), err
}

func parseLayout(text string) (video.Layout, error) {
	layout, err := video.ParseLayout(text)
	if err != nil {
		err = command.Usagef("--video-layout: %w", err)
	}
	return layout, err
}

func (p *producer) videoOptions() []video.SourceOption {
	options := []video.SourceOption{video.InMemory(p.sourceMemory()), video.Slots(p.slots), video.Frames(p.frames)}
	if p.loop {
		options = append(options, video.Loop())
	}
	return options
}
