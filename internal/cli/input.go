package cli

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/internal/stagekit/adcwords"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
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
	ctx, cancel := p.awaitingFIFO()
	defer cancel()
	f, err := interrupt.Open(ctx, path, os.O_RDONLY)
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
	return nil, usageError("there is no %s: choose pattern, pattern:video or pattern:radar", arg)
}

func openTestBytes(p *producer) (pipeline.Source, error) {
	c := stages.PatternConfig{
		FrameBytes: cmp.Or(p.frameBytes, 1<<20), Frames: p.frames, First: p.firstSequence, Slots: p.slots, Verifiable: p.verify,
	}
	if p.gpu != nil {
		c.Memory = p.gpu.Memory()
	}
	return stages.Pattern(c), p.takesOnly("the pattern of test bytes", "frame-bytes")
}

func openColourBars(p *producer) (pipeline.Source, error) {
	layout, err := video.ParseLayout(cmp.Or(p.videoLayout, "1920x1080:yuv420p:bt709:fps=60"))
	if err != nil {
		return nil, usageError("--video-layout: %w", err)
	}
	options := p.videoOptions()
	if p.gpu != nil {
		options = append(options, video.InMemory(p.gpu.Memory()))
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
	if hasExtension(path, ".yuv", ".raw", ".rgb", ".uyvy", ".nv12", ".v210") {
		return nil, usageError("%s does not say what it holds: add --video-layout, such as 1920x1080:uyvy, or --radar-cfg", path)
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
	if hasExtension(path, ".y4m") {
		return openY4M(p, path)
	}
	layout, err := video.ParseLayout(p.videoLayout)
	if err != nil {
		return nil, usageError("--video-layout: %w", err)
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

// chirpProfile returns the profile of --radar-cfg, or else the simulated radar's, as --radar-lanes and
// --radar-order amend it.
func (p *producer) chirpProfile() (profile radar.Profile, err error) {
	order, lanesGiven := strings.ToLower(p.radarOrder), p.flags.Changed("radar-lanes")
	switch {
	case lanesGiven && !slices.Contains([]int{1, 2, 4}, p.radarLanes):
		return profile, usageError("--radar-lanes %d: choose 2 or 4, or 1 for plain I/Q pairs", p.radarLanes)
	case order != "" && order != "iq" && order != "qi":
		return profile, usageError("--radar-order %s: choose iq or qi", p.radarOrder)
	case p.radarCfg == "":
		profile = radar.DefaultProfile()
	default:
		ctx, cancel := p.awaitingFIFO()
		defer cancel()
		if profile, err = interrupt.Call(ctx, p.radarCfg, func() (radar.Profile, error) { return radar.LoadProfile(p.radarCfg) }); err != nil {
			return profile, err
		}
	}
	if lanesGiven {
		profile.Lanes = p.radarLanes
	}
	if order != "" && profile.Real {
		return profile, usageError("--radar-order does not apply: the samples of %s are real", p.radarCfg)
	} else if order != "" {
		profile.QFirst = order == "qi"
	}
	if lanesGiven && (order != "" || profile.Real) {
		profile.OrderUnknown = false
	}
	return profile, nil
}

// recordedProfile is chirpProfile for a real radar's samples, of which nothing may be left to a guess.
func (p *producer) recordedProfile() (radar.Profile, error) {
	profile, err := p.chirpProfile()
	if err != nil {
		return profile, err
	}
	const lanes = "--radar-lanes (2 for an xWR16xx, 18xx or 68xx; 4 for an xWR12xx or 14xx)"
	profile.Encoding = radar.Encoding(strings.ToLower(p.radarEncoding))
	switch {
	case profile.Encoding != "" && !slices.Contains(adcwords.Encodings, string(profile.Encoding)):
		return profile, usageError("--radar-encoding %s: choose one of %s", p.radarEncoding, strings.Join(adcwords.Encodings, ", "))
	case profile.Encoding == radar.OffsetBinary && !p.flags.Changed("radar-lanes"):
		return profile, usageError("--radar-encoding offset-binary needs --radar-lanes, as a TSW1400's order is not the DCA1000's: it is 1 for an xWR16xx or 68xx")
	case profile.OrderUnknown && profile.Real:
		return profile, usageError("%s has no adcbufCfg line to give the order of the samples, and a wrong order makes false targets: add %s", p.radarCfg, lanes)
	case profile.OrderUnknown:
		return profile, usageError("%s has no adcbufCfg line to give the order of the samples, and a wrong order makes false targets: add %s "+
			"and --radar-order (by default iq from mmWave Studio, and qi from the SDK's demo)", p.radarCfg, lanes)
	}
	if _, err := profile.Format(); err != nil {
		return profile, err
	}
	p.logProfile(profile)
	return profile, nil
}

func (p *producer) logProfile(profile radar.Profile) {
	p.console.Info("chirp profile", "frame_bytes", profile.FrameBytes(),
		"range_bin_m", fmt.Sprintf("%.3g", profile.RangeResolution()), "doppler_bin_mps", fmt.Sprintf("%.3g", profile.SpeedResolution()))
}

func (p *producer) radarOptions() []radar.SourceOption {
	options := []radar.SourceOption{radar.InMemory(p.sourceMemory()), radar.Slots(p.slots), radar.Frames(p.frames), radar.FrameBytes(p.frameBytes)}
	if p.loop {
		options = append(options, radar.Loop())
	}
	return options
}

func openRadarScene(p *producer) (pipeline.Source, error) {
	if err := p.takesOnly("pattern:radar", "radar-cfg", "radar-lanes", "radar-order"); err != nil {
		return nil, err
	}
	profile, err := p.chirpProfile()
	if err != nil {
		return nil, err
	}
	p.logProfile(profile)
	scene := radar.NewScene(profile)
	for _, t := range scene.Targets {
		p.console.Info("simulated target", "range_m", fmt.Sprintf("%.3g", t.Range), "speed_mps", fmt.Sprintf("%.3g", t.Speed))
	}
	return radar.Pattern(scene, p.radarOptions()...), nil
}

func isADC(p *producer, arg string) bool {
	return p.radarCfg != "" && !hasExtension(arg, ".y4m") || hasExtension(arg, ".bin") && p.videoLayout == ""
}

func openADC(p *producer, path string) (pipeline.Source, error) {
	if p.radarCfg == "" {
		return nil, usageError("%s does not say what it holds: add --radar-cfg with the .cfg that the radar ran, or --video-layout", path)
	}
	if err := p.takesOnly("a radar recording", "radar-cfg", "radar-lanes", "radar-order", "radar-encoding", "incomplete"); err != nil {
		return nil, err
	}
	options := p.radarOptions()
	if strings.EqualFold(p.incomplete, "keep") {
		options = append(options, radar.KeepIncomplete())
	} else if !strings.EqualFold(p.incomplete, "drop") {
		return nil, usageError("--incomplete %s: choose drop or keep", p.incomplete)
	}
	profile, err := p.recordedProfile()
	if err != nil {
		return nil, err
	}
	f, err := p.openFile(path)
	if err != nil {
		return nil, err
	}
	return radar.ReadADC(f, profile, options...), nil
}

func isSigMF(_ *producer, arg string) bool { return hasExtension(arg, sigmfExtensions...) }

func openSigMF(p *producer, path string) (pipeline.Source, error) {
	return radar.ReadSigMF(path, p.radarOptions()...), p.takesOnly("a SigMF recording", "frame-bytes")
}
