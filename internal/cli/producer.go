package cli

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/capture"
)

type producer struct {
	end
	inputFlags
	listen, advertise string
	wait              int
	grace             time.Duration
	fps               float64
	loop, live        bool
	frameBytes        int
	firstSequence     uint64

	piped bool // the input is not a regular file, so its writer sets the pace

	// An input may set these as it opens.
	endless   bool               // it never ends by itself
	selfPaced bool               // --live need not pace it
	extend    func(*inputReport) // adds keys to the report
}

// Producer returns the producer command.
func Producer() *cobra.Command {
	p := &producer{}
	cmd := &cobra.Command{
		Use:   "producer STREAM INPUT",
		Short: "Publish frames as a stream",
		Long:  "Producer publishes frames as a stream, which consumers on any host can join.\n\nINPUT is one of:\n" + describeInputs() + exitCodesHelp,
		Example: "  producer site.cam0 clip.y4m\n" +
			"  ffmpeg -i movie.mp4 -f yuv4mpegpipe - | producer site.cam0 -\n" +
			"  ffmpeg -f v4l2 -i /dev/video0 -pix_fmt yuv420p -f yuv4mpegpipe - | producer site.cam0 - --live\n" +
			"  producer test pattern --verify --frames 1000",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return fmt.Errorf("it takes a stream's name and an input, but was given %d arguments", len(args))
			}
			return nil
		},
		RunE: action(func(_ *cobra.Command, args []string) error { return p.produce(args[0], args[1]) }),
	}
	fs := cmd.Flags()
	fs.IntVar(&p.wait, "wait", 0, "hold back the first frame until `N` consumers have joined; by default 1, or 0 for a live input")
	fs.Float64Var(&p.fps, "fps", 0, "send `R` frames a second; by default as fast as lossless consumers take them")
	fs.BoolVar(&p.live, "live", false, "treat the input as a sensor that cannot wait: drop and count a frame that finds no free slot; a file goes at its stated rate")
	fs.BoolVar(&p.loop, "loop", false, "start a file again at its end")
	fs.IntVar(&p.frameBytes, "frame-bytes", 0, "`N` bytes in a frame, where the input does not say; 1 MiB for the pattern")
	fs.BoolVar(&p.verify, "verify", false, "make every byte of the pattern follow from its sequence number")
	fs.Uint64Var(&p.firstSequence, "first-sequence", 0, "number the pattern's frames from `N`")
	p.inputFlags.register(fs)
	fs.StringVar(&p.listen, "listen", "", "the tcp link's `HOST[:PORT]`; by default the address by which NATS is reached")
	fs.StringVar(&p.advertise, "advertise", "", "the `HOST[:PORT]` that consumers dial, if that differs from --listen")
	fs.DurationVar(&p.grace, "grace", flow.DefaultGrace, "give up a peer that has been silent for this `TIME`")
	p.end.register(fs)
	return cmd
}

// sourceMemory is where an input that is read by the CPU should put its frames.
func (p *producer) sourceMemory() gpu.Memory {
	if p.gpu == nil {
		return gpu.Host
	}
	return p.gpu.Pinned()
}

func (p *producer) check(input string) error {
	switch changed := p.flags.Changed; {
	case changed("fps") && !(p.fps >= 1e-3 && p.fps <= 1e7):
		return usageError("--fps %v: it must be from 0.001 to 10 million", p.fps)
	case changed("frame-bytes") && (p.frameBytes < 1 || p.frameBytes > gpuring.MaxSlotSize):
		return usageError("--frame-bytes %d: a frame holds from 1 byte to 1 GiB (%d)", p.frameBytes, gpuring.MaxSlotSize)
	case p.wait < 0 || p.wait > flow.MaxMembers:
		return usageError("--wait %d: it must be from 0 to %d", p.wait, flow.MaxMembers)
	case p.grace < control.MinGrace || p.grace > control.MaxGrace:
		return usageError("--grace %v: it must be from %v to %v", p.grace, control.MinGrace, control.MaxGrace)
	case (p.verify || changed("first-sequence")) && !isPattern(input):
		return usageError("--verify and --first-sequence need the input `pattern`, not %s", input)
	}
	return nil
}

func (p *producer) publishOptions() []stages.PublishOption {
	options := []stages.PublishOption{stages.Listen(p.listen), stages.Advertise(p.advertise), stages.Grace(p.grace)}
	for _, o := range p.shared {
		options = append(options, o)
	}
	if p.flags.Changed("wait") {
		options = append(options, stages.WaitFor(p.wait))
	}
	// With nobody to pace it, an endless input would spend a core on frames for no one.
	if (p.endless || p.loop) && p.frames == 0 && p.duration == 0 && p.fps == 0 && !p.live {
		options = append(options, stages.PauseWhenAlone())
	}
	return options
}

func (p *producer) produce(stream, input string) (err error) {
	if err := p.check(input); err != nil {
		return err
	}
	if !isAnyPattern(p, input) {
		p.files.Input("the input", input)
		p.piped = isPipe(input, os.Stdin)
	}
	p.files.Input("--radar-cfg", p.radarCfg)
	p.files.Input("--sdp", p.sdp)
	if err := p.prepare(stream); err != nil {
		return err
	}
	defer p.close(&err)
	source, err := p.openInput(input)
	if err != nil {
		return err
	}
	nc, graph, err := p.start("producer", embedServer)
	if err != nil {
		return err
	}
	node := p.addSource(graph, source)
	if p.gpu != nil {
		node = node.Then(stages.ToGPU(p.gpu.Info().Index))
	}
	publisher := stages.Publish(nc, stream, p.publishOptions()...)
	node.To(publisher)

	err = p.run(graph, func() progress {
		r := publisher.Report()
		present := slices.DeleteFunc(r.Consumers, func(c stages.ConsumerReport) bool { return c.State != string(flow.Streaming) })
		return progress{r.Frames, r.Bytes, fmt.Sprintf("%d consumers", len(present))}
	})
	r := publisher.Report()
	if (p.endless || p.loop) && p.drain.Err() != nil && p.duration == 0 && errors.Is(err, stages.ErrFramesMissing) {
		err = nil // it has no end for a consumer to miss, and each failure has been logged
	}
	if n := len(r.Consumers); err == nil && n > 0 && p.drain.Err() == nil &&
		!slices.ContainsFunc(r.Consumers, func(c stages.ConsumerReport) bool { return c.State == string(flow.Ended) }) {
		err = errors.New("no consumer got to the end of the stream: every one was lost")
	}
	return p.conclude(err, summarizeProducer(r), p.extendReport(r))
}

// An extendedReport has the keys of a producer's report, and those that its input adds.
type extendedReport struct {
	stages.ProducerReport
	inputReport
}

func (p *producer) extendReport(r stages.ProducerReport) extendedReport {
	report := extendedReport{ProducerReport: r}
	if p.extend != nil {
		p.extend(&report.inputReport)
	}
	return report
}

// An inputReport holds the keys that only some inputs give.
type inputReport struct {
	Packets *capture.Report `json:"packets,omitempty"`
}

func summarizeProducer(r stages.ProducerReport) (lines []string) {
	if r.Frames == 0 {
		return nil
	}
	lines = append(lines, "published "+describeTotals(r.Frames, r.Bytes, r.Seconds))
	if len(r.Dropped) > 0 {
		lines[0] += ", " + describeDrops(r.Dropped)
	}
	const most = 10
	for _, c := range r.Consumers[max(len(r.Consumers)-most, 0):] {
		line := fmt.Sprintf("  %s: %s, %s; %v", c.Consumer, countFrames(c.Frames), describeDrops(c.Dropped), c.Path)
		if c.State == string(flow.Evicted) {
			line += fmt.Sprintf("; evicted, with %d unconfirmed", c.Unconfirmed)
		} else if c.State == string(flow.ConsumerFailed) {
			line += "; failed"
		}
		lines = append(lines, line)
	}
	if n := len(r.Consumers) - most; n > 0 {
		lines = append(lines, fmt.Sprintf("  and %d earlier consumers, which --report lists", n))
	}
	for _, g := range r.Groups {
		line := fmt.Sprintf("  group %s: %s, %s", g.Group, countFrames(g.Frames), describeDrops(g.Dropped))
		if g.Unconfirmed > 0 {
			line += fmt.Sprintf(", %d unconfirmed", g.Unconfirmed)
		}
		lines = append(lines, line)
	}
	return lines
}
