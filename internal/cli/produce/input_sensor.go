package produce

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/packet"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/capture"
	"github.com/penstock-go/penstock/stages/radar"
)

func isUDP(arg string) bool { return strings.HasPrefix(strings.ToLower(arg), "udp:") }

// isPacketCapture reads the start of a regular file to find out. It cannot do that with a pipe, which would lose the bytes.
func (p *producer) isPacketCapture(arg string) bool {
	if endpoint.HasExtension(strings.TrimSuffix(arg, ".gz"), ".pcap", ".pcapng", ".cap") || arg == "-" && (p.protocol != "" || p.sdp != "") {
		return true
	}
	info, err := os.Stat(arg)
	if err != nil || !info.Mode().IsRegular() {
		return err == nil && p.protocol != ""
	}
	f, err := os.Open(arg)
	if err != nil {
		return false
	}
	defer f.Close()
	return packet.HoldsCapture(f)
}

// protocolFlags lists the flags that belong to each protocol.
var protocolFlags = map[string][]string{
	"dca1000": {"radar-cfg", "radar-lanes", "radar-order", "radar-encoding", "frame-bytes"},
	"vita49":  {"stream-id", "bits", "byte-order", "sample-rate", "frame-bytes"},
	"rtp":     {"sdp"},
}

// chooseProtocol returns the packets' protocol, and refuses the flags that do not apply to it or to the input.
func (p *producer) chooseProtocol(arg string) (string, error) {
	protocol := p.protocol
	switch {
	case protocol == "difi":
		protocol = "vita49"
	case protocol == "" && p.sdp != "":
		protocol = "rtp"
	case protocol == "" && p.radarCfg != "":
		protocol = "dca1000"
	case protocol == "":
		return "", command.Usagef("%s does not say what its packets hold: add --protocol dca1000, vita49 or rtp", arg)
	}
	what, own := "a capture of "+protocol, []string{"port", "recorded-pace"}
	if p.liveSensor {
		what, own = "live "+protocol, []string{"xdp", "join-on"}
	}
	if p.liveSensor && (p.loop || p.fps != 0) {
		return "", command.Usagef("--loop and --fps do not apply to a live sensor, which sets its own pace")
	}
	return protocol, p.takesOnly(what, slices.Concat(own, protocolFlags[protocol], []string{"protocol", "sender", "incomplete", "window"})...)
}

func (p *producer) captureOptions() []capture.Option {
	order := map[string]binary.ByteOrder{"big": binary.BigEndian, "little": binary.LittleEndian}[p.byteOrder]
	options := []capture.Option{
		capture.InMemory(p.sourceMemory()), capture.Slots(p.slots), capture.Frames(p.frames), capture.Window(p.window),
		capture.FrameBytes(p.frameBytes), capture.Bits(p.bits), capture.SampleRate(p.sampleRate), capture.ByteOrder(order),
	}
	if p.incomplete == "keep" {
		options = append(options, capture.KeepIncomplete())
	}
	if p.loop {
		options = append(options, capture.Loop())
	}
	if p.Flags.Changed("stream-id") {
		options = append(options, capture.StreamID(p.streamID))
	}
	return options
}

func (p *producer) session() (s capture.Session, err error) {
	if p.sdp == "" {
		return s, command.Usagef("--protocol rtp needs --sdp: the packets do not give the picture's size or depth")
	}
	f, err := p.openFile(p.sdp)
	if err != nil {
		return s, err
	}
	if s, err = capture.ParseSDP(f); err != nil {
		return s, fmt.Errorf("%s: %w", p.sdp, err)
	}
	return s, nil
}

// ParseUDP returns the ADDR:PORT of udp://ADDR:PORT. It also accepts a bare ADDR:PORT, and ffmpeg's udp://@ADDR:PORT.
func ParseUDP(arg string) (string, packet.Flow, error) {
	address := arg
	if isUDP(arg) {
		address = strings.TrimRight(strings.TrimLeft(arg[len("udp:"):], "/@"), "/")
	}
	flow, err := packet.ParseFlow(address)
	if err == nil && flow.Port == 0 {
		err = fmt.Errorf("%s: the port must be from 1 to 65535", arg)
	}
	if err != nil {
		return "", flow, command.Usagef("%w", err)
	}
	return address, flow, nil
}

func (p *producer) packetSource(arg string) (from capture.Packets, err error) {
	address := ":0" // port 0 selects the protocol's default
	var flow packet.Flow
	if isUDP(arg) {
		address, flow, err = ParseUDP(arg)
	}
	switch sdpMayGiveGroup := p.sdp != "" && !flow.Address.IsValid(); {
	case err != nil:
		return from, err
	case p.joinOn != "" && !flow.Address.IsMulticast() && !sdpMayGiveGroup:
		return from, command.Usagef("--join-on does not apply to %s, which is not a multicast group", arg)
	case p.xdp != "":
		from = capture.XDP(p.xdp, address)
	case p.liveSensor:
		from = capture.UDP(address)
	default:
		f, err := p.openFile(arg)
		if err != nil {
			return from, err
		}
		from = capture.File(f, fmt.Sprint(":", p.port))
		if p.recordedPace {
			from = from.RecordedPace()
		}
	}
	if p.sender != "" {
		sender, err := netip.ParseAddr(p.sender)
		if err != nil {
			return from, command.Usagef("--sender %s: give an IP address, with no port", p.sender)
		}
		from = from.From(sender)
	}
	return from.JoinOn(p.joinOn), nil
}

func (p *producer) openSensor(arg string) (pipeline.Source, error) {
	if endpoint.HasExtension(arg, ".sdp") {
		if p.sdp != "" {
			return nil, command.Usagef("--sdp does not apply: the input is an SDP file itself")
		}
		p.sdp = arg
	}
	protocol, err := p.chooseProtocol(arg)
	if err != nil {
		return nil, err
	}
	if p.live && !p.liveSensor && !p.piped && p.fps == 0 {
		p.recordedPace = true // a capture's rate comes from its packets' times
	}
	from, err := p.packetSource(arg)
	if err != nil {
		return nil, err
	}
	options := p.captureOptions()
	switch protocol {
	case "dca1000":
		var profile radar.Profile
		profile, err = p.dcaProfile()
		p.sensor = capture.DCA1000(from, profile, options...)
	case "vita49":
		p.sensor = capture.VITA49(from, options...)
	case "rtp":
		var session capture.Session
		session, err = p.session()
		p.sensor = capture.RTP(from, session, options...)
	}
	if p.xdp != "" {
		return requiredXDP{p.sensor}, err
	}
	return p.sensor, err
}

// dcaProfile returns the radar's profile, or the zero profile if --frame-bytes gives the frame size.
func (p *producer) dcaProfile() (profile radar.Profile, err error) {
	switch {
	case (p.radarCfg == "") == (p.frameBytes == 0):
		return profile, command.Usagef("the DCA1000's packets do not say where frames end: give either --radar-cfg or --frame-bytes")
	case p.radarCfg != "":
		return p.recordedProfile()
	case slices.ContainsFunc([]string{"radar-lanes", "radar-order", "radar-encoding"}, p.Flags.Changed):
		return profile, command.Usagef("--radar-lanes, --radar-order and --radar-encoding need --radar-cfg")
	}
	return profile, nil
}

// requiredXDP makes the command exit 3 if XDP is not permitted or not supported.
type requiredXDP struct{ *capture.Receiver }

func (x requiredXDP) Produce(ctx context.Context, env *pipeline.Env) error {
	err := x.Receiver.Produce(ctx, env)
	if x.Report().Source == "" && (errors.Is(err, os.ErrPermission) || errors.Is(err, errors.ErrUnsupported)) {
		return command.Unmetf("%w", err)
	}
	return err
}
