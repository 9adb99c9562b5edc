// Package produce is the command `penstock produce`, which is also built alone as `producer`.
//
//	produce.go  runs the pipeline, and summarizes the run
//	flags.go    the flags
//	inputs.go   chooses the input, and opens patterns and video; input_*.go open radar recordings and sensors
//	live.go     paces the input, and warns if a pipe is read too slowly
package produce

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/capture"
)

type producer struct {
	endpoint.Endpoint
	flags
	slots  int
	frames uint64
	piped  bool // the input is not a regular file, so its writer sets the pace

	// An input sets these when it opens.
	sensor     *capture.Receiver // nil unless it consists of packets
	liveSensor bool              // the packets come from the network
}

// Command returns the command. Its name is what the user types: "producer" or "penstock produce".
func Command(name string) *cobra.Command {
	p := &producer{}
	cmd := &cobra.Command{
		Use:   strings.TrimPrefix(name, "penstock ") + " STREAM INPUT",
		Short: "Publish frames as a stream",
		Long:  "Publishes frames as a stream, which consumers on any host can join.\n\n" + inputsHelp + command.ExitCodesHelp,
		Example: fmt.Sprintf("  %[1]s site.cam0 clip.y4m\n"+
			"  ffmpeg -i movie.mp4 -f yuv4mpegpipe - | %[1]s site.cam0 -\n"+
			"  ffmpeg -f v4l2 -i /dev/video0 -pix_fmt yuv420p -f yuv4mpegpipe - | %[1]s site.cam0 - --live\n"+
			"  %[1]s test pattern --verify --frames 1000", name),
		Args: command.Args(2, 2, "a stream's name and an input"),
		RunE: command.Action(func(args []string) error { return p.produce(args[0], args[1]) }),
	}
	p.addFlags(command.NewFlags(cmd))
	return cmd
}

func (p *producer) produce(stream, input string) (err error) {
	if (p.verify || p.Flags.Changed("first-sequence")) && !strings.EqualFold(input, "pattern") {
		return command.Usagef("--verify and --first-sequence need the input `pattern`, not %s", input)
	}
	p.slots, p.frames = config.Get[int](p.Flags.Values, config.Slots), config.Get[uint64](p.Flags.Values, config.Frames)
	if !isPattern(input) {
		p.Files.Input("the input", input)
		p.piped = endpoint.IsPipe(input, os.Stdin)
	}
	p.Files.Input("--radar-cfg", p.radarCfg)
	p.Files.Input("--sdp", p.sdp)
	if err := p.Prepare(stream); err != nil {
		return err
	}
	defer p.Close(&err)
	source, err := p.openInput(input)
	if err != nil {
		return err
	}
	server := &natsd.Embedded{Log: p.Console.Logger}
	p.OnClose(func() error { server.Close(); return nil })
	nc, graph, err := p.Connect("producer", server.Start)
	if err != nil {
		return err
	}
	node := p.addSource(graph, source)
	if p.GPU != nil {
		node = node.Then(stages.ToGPU(p.GPU.Info().Index))
	}
	endless := isPattern(input) || p.loop
	options := stageopts.Publish(p.Flags.Values)
	// If nothing paces or limits an endless input, it would use a whole core while there is no consumer.
	if endless && p.frames == 0 && p.Duration == 0 && p.fps == 0 && !p.live {
		options = append(options, stages.PauseWhenAlone())
	}
	publisher := stages.Publish(nc, stream, options...)
	node.To(publisher)

	err = p.Run(graph, func() command.Progress {
		r := publisher.Report()
		streaming := slices.DeleteFunc(r.Consumers, func(c stages.ConsumerReport) bool { return c.State != string(flow.Streaming) })
		return command.Progress{Frames: r.Frames, Bytes: r.Bytes, Detail: fmt.Sprintf("consumers: %d", len(streaming))}
	})
	r := publisher.Report()
	if endless && p.Drain.Err() != nil && p.Duration == 0 && errors.Is(err, stages.ErrFramesMissing) {
		err = nil // an endless stream has no end that a consumer could miss, and each consumer's failure was logged
	}
	if n := len(r.Consumers); err == nil && n > 0 && p.Drain.Err() == nil &&
		!slices.ContainsFunc(r.Consumers, func(c stages.ConsumerReport) bool { return c.State == string(flow.Ended) }) {
		err = errors.New("no consumer got to the end of the stream: every one was lost")
	}
	full, summary := report{ProducerReport: r}, summarize(r)
	if p.sensor != nil {
		full.Packets = new(p.sensor.Report())
		if full.Packets.Source != "" && (p.liveSensor || full.Packets.Used > 0) {
			summary = slices.Insert(summary, 0, fmt.Sprint(*full.Packets))
		}
	}
	return p.Finish(err, summary, full)
}

// A report is what --report writes.
type report struct {
	stages.ProducerReport
	Packets *capture.Report `json:"packets,omitempty"`
}

func summarize(r stages.ProducerReport) (lines []string) {
	if r.Frames == 0 {
		return nil
	}
	lines = append(lines, "published "+command.DescribeTotals(r.Frames, r.Bytes, r.Seconds))
	if len(r.Dropped) > 0 {
		lines[0] += ", " + command.DescribeDrops(r.Dropped)
	}
	const most = 10
	for _, c := range r.Consumers[max(len(r.Consumers)-most, 0):] {
		line := fmt.Sprintf("  %s: %s, %s; %v", c.Consumer, command.CountFrames(c.Frames), command.DescribeDrops(c.Dropped), c.Path)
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
		line := fmt.Sprintf("  group %s: %s, %s", g.Group, command.CountFrames(g.Frames), command.DescribeDrops(g.Dropped))
		if g.Unconfirmed > 0 {
			line += fmt.Sprintf(", %d unconfirmed", g.Unconfirmed)
		}
		lines = append(lines, line)
	}
	return lines
}
