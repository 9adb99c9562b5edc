package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/internal/packet"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A Receiver is a [pipeline.Source] that assembles a sensor's packets into frames. Make one with [DCA1000], [VITA49]
// or [RTP]. One pipeline can use it at a time. It needs no closing, because the pipeline owns its ring.
//
// A live receiver cannot slow its sensor down, so it drops a frame as "source_overrun" if no slot is free. A receiver
// that reads a [File] waits for a slot instead. Frames are numbered from 0, and a dropped frame leaves a gap.
//
// The format's attribute "time_source" is "sensor" if capture times come from the packets' timestamps, and "arrival"
// if they are the times at which the packets arrived. A [File] keeps its recorded times, which go on rising with [Loop].
type Receiver struct {
	name        string
	from        Packets
	config      config
	newProtocol func(*run) protocol

	mu     sync.Mutex // guards the snapshot below, which Report reads
	counts counts
	status packet.Status
}

func newReceiver(name string, from Packets, options []Option, newProtocol func(*run) protocol) *Receiver {
	return &Receiver{name: name, from: from, newProtocol: newProtocol, config: stagekit.Apply(config{window: packet.DefaultWindow}, options)}
}

// Name returns the protocol's name: "dca1000", "vita49" or "rtp".
func (r *Receiver) Name() string { return r.name }

// Report returns a copy of the packet counts. During a run they are up to about 20 ms old, and after it they are exact.
// Any goroutine may call it.
func (r *Receiver) Report() Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	report, s := r.counts.report(), r.status
	report.Source, report.KernelDrops = s.Source, s.Dropped
	if s.Mode != "" {
		report.XDP = &XDPReport{s.Mode, s.ZeroCopy, s.Queues, s.Passed, s.Why}
	}
	return report
}

// A run is the state of one call of Produce, which one goroutine uses. The protocol, sequencer and assembler embed it.
type run struct {
	config
	counts
	receiver     *Receiver
	from         Packets
	log          *slog.Logger
	protocol     protocol
	sequencer    sequencer
	frames       assembler
	format       pipeline.Format // set by the protocol
	frameTimeout time.Duration   // after this much silence, the last open frame is closed
	current      dataPacket      // the packet being handled; a local variable would be allocated
	unusedPorts  map[uint16]bool // up to eight ports to which a file's unused packets went, for the error message
	warned       map[string]bool
}

// Produce receives packets until ctx ends, the file ends, or the [Frames] limit is reached. Only the pipeline calls it.
// If a file yields no frame, the error describes what the file does hold.
func (r *Receiver) Produce(ctx context.Context, env *pipeline.Env) error {
	if err := errors.Join(r.from.check(), r.config.check(r.name, &r.from)); err != nil {
		return err
	}
	state := &run{config: r.config, receiver: r, from: r.from, log: env.Logger(), frameTimeout: time.Second}
	state.unusedPorts, state.warned = map[uint16]bool{}, map[string]bool{}
	state.sequencer = sequencer{run: state, restartLog: rate.Sometimes{First: 3, Interval: time.Minute}}
	state.frames = assembler{run: state, ctx: ctx, env: env}
	state.protocol = r.newProtocol(state)
	for {
		sentBefore := state.frames.sent
		switch err := state.readInput(ctx); {
		case err != nil || state.from.live || state.frames.done():
			return err
		case state.frames.sent == 0:
			return state.noFrameError()
		case !state.Loop || state.frames.sent == sentBefore: // looping on a pass that sends nothing would never end
			return nil
		}
		state.frames.clock.nextPass()
	}
}

// readInput makes one pass over the input.
func (r *run) readInput(ctx context.Context) (err error) {
	if err := r.protocol.prepare(ctx); err != nil {
		return err
	}
	in, err := r.from.open(ctx, &r.from)
	if err != nil {
		return err
	}
	defer func() {
		r.updateReport(in)
		err = errors.Join(err, in.Close())
	}()
	if r.from.paced {
		in = packet.Paced(in, 1)
	}
	r.updateReport(in)
	if r.from.live {
		if r.format.Size != 0 { // so that consumers can join before the sensor starts
			r.frames.setFormat(r.format)
		}
		r.logStart(in.Status())
	}
	err = r.receive(ctx, in)
	if !r.from.live {
		r.frames.fail(ctx.Err()) // a frame that was only partly read must not count as incomplete
	}
	r.sequencer.finish()
	if err == nil && !r.from.live && !r.frames.done() {
		return r.protocol.checkFile()
	}
	return cmp.Or(r.frames.err, err)
}

// drainTimeout limits how long a live receiver reads the packets in the kernel's buffers after its context ends.
const drainTimeout = 100 * time.Millisecond

func (r *run) receive(ctx context.Context, in packet.Reader) error {
	var drainStart time.Time
	everyTick := rate.Sometimes{Interval: packet.Tick}
	for !r.frames.done() {
		batch, err := in.Read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for i := 0; i < len(batch) && !r.frames.done(); i++ {
			r.handle(&batch[i])
		}
		if len(batch) == 0 && r.from.live {
			r.sequencer.idle(time.Now().UnixNano())
		}
		everyTick.Do(func() { r.updateReport(in) })
		if ctx.Err() != nil {
			drainStart = cmp.Or(drainStart, time.Now())
			if !r.from.live || len(batch) == 0 || time.Since(drainStart) > drainTimeout {
				return ctx.Err()
			}
		}
	}
	return nil
}

var skipOutcomes = [...]outcome{packet.Foreign: foreign, packet.Short: short, packet.Fragment: fragment}

func (r *run) handle(raw *packet.Packet) {
	r.Received++
	p, result := &r.current, skipOutcomes[raw.Skip]
	if raw.Skip == 0 {
		*p = dataPacket{sender: sender{address: raw.From, port: raw.Port}, arrived: raw.Time}
		result = r.protocol.parse(raw.Data, p)
	}
	if result == hasSamples {
		p.checksum = checksum(raw.Data)
		r.sequencer.add(p)
		return
	}
	r.outcomes[result]++
	if !r.from.live && raw.Port != 0 && len(r.unusedPorts) < 8 {
		r.unusedPorts[raw.Port] = true
	}
}

// updateReport updates the receiver's snapshot, and warns once about each problem that the counts show.
func (r *run) updateReport(in packet.Reader) {
	s := in.Status()
	r.receiver.mu.Lock()
	r.receiver.counts, r.receiver.status = r.counts, s
	r.receiver.mu.Unlock()
	if s.Dropped > 0 {
		r.warnOnce("the kernel is dropping packets, as this receiver is not keeping up")
	}
	if s.Passed > 0 {
		r.warnOnce("some packets come through the network stack, not by XDP: they are fragmented, have IP options, or arrive on another interface")
	}
	const noFrame = "packets are arriving, but no frame has come of them"
	allDiscarded := r.outcomes[used] == 0 && r.Received-uint64(len(r.sequencer.pending)) >= 32
	if r.from.live && r.frames.sent == 0 && !r.warned[noFrame] && (r.frames.dropped >= 3 || allDiscarded) {
		r.warnOnce(noFrame, "packets", r.report().String(), "hint", r.protocol.hint())
	}
}

func (r *run) warnOnce(text string, args ...any) {
	if !r.warned[text] {
		r.warned[text] = true
		r.log.Warn(text, args...)
	}
}

func (r *run) logStart(s packet.Status) {
	level, args := slog.LevelInfo, []any{"address", r.from.flow.String(), "source", s.Source}
	if s.Mode != "" {
		args = append(args, "mode", s.Mode, "zero_copy", s.ZeroCopy, "queues", s.Queues)
	}
	if s.Why != "" {
		level, args = slog.LevelWarn, append(args, "why", s.Why)
	}
	if r.frames.err == nil {
		r.log.Log(context.Background(), level, "waiting for packets", args...)
	}
}

// noFrameError explains why a file yielded no frame.
func (r *run) noFrameError() error {
	switch {
	case r.Received == 0:
		return errors.New("the capture holds no data: it has no packets")
	case r.frames.dropped > 0:
		return fmt.Errorf("the capture holds no whole frame of %d bytes (%v): %s, or keep incomplete frames", r.frames.size, r.report(), r.protocol.hint())
	}
	where, ports := "", "none is UDP"
	if r.from.flow.Port != 0 {
		where = " for " + r.from.flow.String()
	}
	if len(r.unusedPorts) > 0 {
		ports = fmt.Sprint("they went to the UDP ports ", slices.Sorted(maps.Keys(r.unusedPorts)))
	}
	return fmt.Errorf("the capture holds no data%s (%v; %s): %s", where, r.report(), ports, r.protocol.hint())
}

// setTimeSource records in r.format which clock the capture times are on, and where they come from.
func (r *run) setTimeSource(clock pipeline.Clock, fromSensor bool) {
	attrs := map[string]string{"time_source": "arrival"}
	maps.Copy(attrs, r.format.Attrs)
	if fromSensor {
		attrs["time_source"] = "sensor"
	}
	r.format.Clock, r.format.Attrs = clock, attrs
}
