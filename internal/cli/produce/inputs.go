package produce

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// An input is one kind of thing that the producer reads.
type input struct {
	usage, help string
	matches     func(p *producer, arg string) bool
	// open creates a source that obeys --frames, --slots and --loop, and puts its frames in p.sourceMemory() or on p.GPU.
	open func(p *producer, arg string) (pipeline.Source, error)
}

// inputs is searched in order. The last entry matches anything.
var inputs = []input{
	{"udp://ADDR:PORT", "a live sensor, with --protocol; ADDR is a local address, a multicast group or empty", isUDP, openSensor},
	{"camera.sdp", "the live RTP video that an SDP file describes", isSDP, openSensor},
	{"x.pcap, -", "a sensor's packets in a pcap or pcapng capture, with --protocol", isPacketCapture, openSensor},
	{"pattern[:video|:radar]", "test bytes, colour bars, or a simulated radar with moving targets", isAnyPattern, openPattern},
	{"rec.sigmf-meta", "a SigMF recording, or a .sigmf archive", isSigMF, openSigMF},
	{"adc_data.bin, -", "a TI radar recording, with --radar-cfg", isADC, openADC},
	{"clip.yuv, -", "raw video, with --video-layout", func(p *producer, _ string) bool { return p.videoLayout != "" }, openRawVideo},
	{"clip.y4m, -", "Y4M video, from a file or standard input", func(*producer, string) bool { return true }, openY4M},
}

func (p *producer) openInput(arg string) (pipeline.Source, error) {
	i := slices.IndexFunc(inputs, func(in input) bool { return in.matches(p, arg) })
	return inputs[i].open(p, arg)
}

func describeInputs() (text string) {
	for _, in := range slices.Backward(inputs) {
		text += command.HelpLine(in.usage, in.help)
	}
	return text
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

func isPattern(arg string) bool { return strings.EqualFold(arg, "pattern") }

func isAnyPattern(_ *producer, arg string) bool {
	name, _, _ := strings.Cut(arg, ":")
	return isPattern(name)
}

func openPattern(p *producer, arg string) (pipeline.Source, error) {
	p.endless = true
	switch strings.ToLower(arg) {
	case "pattern":
		return openTestBytes(p)
	case "pattern:video":
		return openColourBars(p)
	case "pattern:radar":
		return openRadarScene(p)
	}
	return nil, command.Usagef("there is no %s: choose pattern, pattern:video or pattern:radar", arg)
}

func openTestBytes(p *producer) (pipeline.Source, error) {
	c := stages.PatternConfig{
		FrameBytes: cmp.Or(p.frameBytes, 1<<20), Frames: p.frames, First: p.firstSequence, Slots: p.slots, Verifiable: p.verify,
	}
	if p.GPU != nil {
		c.Memory = p.GPU.Memory()
	}
	return stages.Pattern(c), p.takesOnly("the pattern of test bytes", "frame-bytes")
}
