// Package consume is the command `penstock consume`, which is also built alone as `consumer`.
//
//	consume.go  the flags; runs the pipeline, and summarizes the run
//	outputs.go  the table of output files, and the sinks that write them
//
// The stages of --process are in package config/process.
package consume

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/process"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

type consumer struct {
	endpoint.Endpoint
	verify  bool
	process []string

	chain process.Chain // parsed from process
	piped bool          // the output is a pipe or a socket, so its reader can block a write
}

// Command returns the command. Its name is what the user types: "consumer" or "penstock consume".
func Command(name string) *cobra.Command {
	c := &consumer{}
	cmd := &cobra.Command{
		Use:   strings.TrimPrefix(name, "penstock ") + " STREAM [OUTPUT]",
		Short: "Receive a stream's frames",
		Long: "Joins a stream, waits for its producer if there is none yet, and receives its frames.\n\n" +
			"Without an OUTPUT the frames are only counted. OUTPUT is one of:\n" + describeOutputs() + process.Help(config.Flags) + command.ExitCodesHelp,
		Example: fmt.Sprintf("  %[1]s site.cam0 out.y4m\n"+
			"  %[1]s site.cam0 - --policy latest | ffplay -\n"+
			"  %[1]s test --verify --require zero-copy", name),
		Args: command.Args(1, 2, "a stream's name and an optional output"),
		RunE: command.Action(func(args []string) error { return c.consume(args[0], append(args, "")[1]) }),
	}
	c.addFlags(command.NewFlags(cmd))
	return cmd
}

// addFlags adds the flags that only the consumer has. Package endpoint has those that the producer has too, and package
// config has the stream's options.
func (c *consumer) addFlags(f *command.Flags) {
	f.Options(config.ConsumerOptions...)
	f.BoolVar(&c.Files.Overwrite, "overwrite", false, "replace the output if it exists")
	f.BoolVar(&c.verify, "verify", false, "check every byte of a pattern that was published with --verify")
	f.StringSliceVar(&c.process, "process", nil, "pass the frames through these `STAGE`s, separated by commas")
	f.Suggest("process", process.Names()...)
	c.AddFlags(f)
}

// keepsAll reports whether the consumer records every frame to a regular file, and was given no policy.
func (c *consumer) keepsAll(output string) bool {
	given := c.Flags.Values.Has
	if output == "" || given(config.Policy) || given(config.Group) || c.chain.SkipsFrames || endpoint.HasExtension(output, ".png") {
		return false
	}
	return !endpoint.IsPipe(output, os.Stdout)
}

func (c *consumer) consume(stream, output string) (err error) {
	if c.chain, err = process.Parse(config.Flags, c.process); err != nil {
		return err
	}
	for _, path := range c.chain.Kernels {
		c.Files.Input("the kernel", path)
	}
	if err := c.Prepare(stream); err != nil {
		return err
	}
	defer c.Close(&err)
	c.OnClose(c.Files.Close)
	if c.GPU == nil && len(c.chain.Kernels) > 0 {
		return command.Unmetf("--process kernel needs a GPU, but the ring is in host memory")
	}
	options := stageopts.Subscribe(c.Flags.Values)
	if c.keepsAll(output) {
		options = append(options, stages.KeepAll())
	}
	if c.GPU != nil {
		options = append(options, stages.OnGPU(c.GPU.Info().Index))
	}
	sink, err := c.openOutput(output)
	if err != nil {
		return err
	}
	nc, graph, err := c.Connect("consumer", nil)
	if err != nil {
		return err
	}

	if c.piped {
		abort, abandon := context.WithCancelCause(c.Abort)
		defer abandon(nil)
		c.Abort = abort
		context.AfterFunc(c.Drain, func() { sink.abandonIfStuck(abort, abandon) })
	}
	subscriber := stages.Subscribe(nc, stream, options...)
	node := graph.From(subscriber)
	if c.verify {
		node.To(stages.Verify())
	}
	for _, p := range c.chain.Stages {
		node = node.Then(p)
	}
	if sink != nil && c.GPU != nil {
		node = node.Then(stages.ToHost())
	}
	if sink != nil {
		node.To(sink)
	} else if !c.verify || len(c.chain.Stages) > 0 {
		node.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })).Named("discard")
	}

	err = c.Run(graph, func() command.Progress {
		r := subscriber.Report()
		detail := "waiting for a producer"
		if r.Path != nil && r.State != "waiting" {
			detail = fmt.Sprintf("%s, p99 %s, %v", command.DescribeDrops(r.Dropped), command.Micros(r.Latency.P99), r.Path)
		}
		return command.Progress{Frames: r.Frames, Bytes: r.Bytes, Detail: detail}
	})
	r := subscriber.Report()
	if n := r.UnderWay(); n > 0 && c.Abort.Err() != nil { // they are queued behind a stage that is stuck in a write
		r.Dropped[flow.Abandoned.String()] += n
	}
	if endpoint.Completed(err) && r.Path != nil && sink != nil && !sink.written.Load() {
		c.Files.KeepNew()
		c.Console.Warn("the stream had no frame to write, so no file was replaced")
	}
	return c.Finish(err, summarize(r, c.verify && endpoint.Completed(err)), r)
}

func summarize(r stages.ConsumerReport, verified bool) []string {
	if r.Path == nil {
		return nil
	}
	first := "received " + command.DescribeTotals(r.Frames, r.Bytes, r.Seconds) + ", " + command.DescribeDrops(r.Dropped)
	if len(r.GroupDropped) > 0 {
		first += "; its group " + command.DescribeDrops(r.GroupDropped)
	}
	if r.Unconfirmed > 0 {
		first += fmt.Sprintf(", %d unconfirmed", r.Unconfirmed)
	}
	if verified {
		first += ", every byte verified"
	}
	lines := []string{first, fmt.Sprintf("  path     %v: %s", r.Path, r.Path.Why)}
	if r.Frames > 0 {
		lines = append(lines, "  latency  "+command.DescribeLatency(r.Latency))
	}
	if r.Age != nil && len(r.Stages) > 1 { // with only a sink, it is the latency
		lines = append(lines, fmt.Sprintf("  at sink  p50 %s, p99 %s, max %s", command.Micros(r.Age.P50), command.Micros(r.Age.P99), command.Micros(r.Age.Max)))
	}
	return lines
}
