package produce

import (
	"fmt"
	"slices"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/radar"
)

// chirpProfile returns the profile of --radar-cfg, or else the simulated radar's. --radar-lanes and --radar-order
// override what it says.
func (p *producer) chirpProfile() (profile radar.Profile, err error) {
	lanesGiven := p.Flags.Changed("radar-lanes")
	switch {
	case lanesGiven && !slices.Contains([]int{1, 2, 4}, p.radarLanes):
		return profile, command.Usagef("--radar-lanes %d: choose 2 or 4, or 1 for plain I/Q pairs", p.radarLanes)
	case p.radarCfg == "":
		profile = radar.DefaultProfile()
	default:
		ctx, cancel := p.FIFOContext()
		defer cancel()
		if profile, err = interrupt.Call(ctx, p.radarCfg, func() (radar.Profile, error) { return radar.LoadProfile(p.radarCfg) }); err != nil {
			return profile, err
		}
	}
	if lanesGiven {
		profile.Lanes = p.radarLanes
	}
	if p.radarOrder != "" && profile.Real {
		return profile, command.Usagef("--radar-order does not apply: the samples of %s are real", p.radarCfg)
	}
	if p.radarOrder != "" {
		profile.QFirst = p.radarOrder == "qi"
	}
	if lanesGiven && (p.radarOrder != "" || profile.Real) {
		profile.OrderUnknown = false
	}
	return profile, nil
}

// recordedProfile is chirpProfile for a real radar's samples, whose layout must be known exactly.
func (p *producer) recordedProfile() (radar.Profile, error) {
	profile, err := p.chirpProfile()
	if err != nil {
		return profile, err
	}
	const lanes = "--radar-lanes (2 for an xWR16xx, 18xx or 68xx; 4 for an xWR12xx or 14xx)"
	profile.Encoding = radar.Encoding(p.radarEncoding)
	switch {
	case profile.Encoding == radar.OffsetBinary && !p.Flags.Changed("radar-lanes"):
		return profile, command.Usagef("--radar-encoding offset-binary needs --radar-lanes, as a TSW1400's order is not the DCA1000's: it is 1 for an xWR16xx or 68xx")
	case profile.OrderUnknown && profile.Real:
		return profile, command.Usagef("%s has no adcbufCfg line to give the order of the samples, and a wrong order makes false targets: add %s", p.radarCfg, lanes)
	case profile.OrderUnknown:
		return profile, command.Usagef("%s has no adcbufCfg line to give the order of the samples, and a wrong order makes false targets: add %s "+
			"and --radar-order (by default iq from mmWave Studio, and qi from the SDK's demo)", p.radarCfg, lanes)
	}
	if _, err := profile.Format(); err != nil {
		return profile, err
	}
	p.logProfile(profile)
	return profile, nil
}

func (p *producer) logProfile(profile radar.Profile) {
	p.Console.Info("chirp profile", "frame_bytes", profile.FrameBytes(),
		"range_bin_m", fmt.Sprintf("%.3g", profile.RangeResolution()), "doppler_bin_mps", fmt.Sprintf("%.3g", profile.SpeedResolution()))
}

func (p *producer) radarOptions() []radar.SourceOption {
	options := []radar.SourceOption{radar.InMemory(p.sourceMemory()), radar.Slots(p.slots), radar.Frames(p.frames), radar.FrameBytes(p.frameBytes)}
	if p.loop {
		options = append(options, radar.Loop())
	}
	return options
}

func (p *producer) openRadarScene() (pipeline.Source, error) {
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
		p.Console.Info("simulated target", "range_m", fmt.Sprintf("%.3g", t.Range), "speed_mps", fmt.Sprintf("%.3g", t.Speed))
	}
	return radar.Pattern(scene, p.radarOptions()...), nil
}

func (p *producer) openADC(path string) (pipeline.Source, error) {
	if err := p.takesOnly("a radar recording", "radar-cfg", "radar-lanes", "radar-order", "radar-encoding", "incomplete"); err != nil {
		return nil, err
	}
	options := p.radarOptions()
	if p.incomplete == "keep" {
		options = append(options, radar.KeepIncomplete())
	}
	profile, err := p.recordedProfile()
	if err != nil {
		return nil, err
	}
	f, err := p.openFile(path)
	return radar.ReadADC(f, profile, options...), err
}
