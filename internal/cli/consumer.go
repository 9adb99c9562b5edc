package cli

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

type consumer struct {
	end
	outputFlags
	policy, group string
	follow        bool
	process       []string

	piped bool // the output is a pipe or a socket, so its reader can block a write
}

// Consumer returns the consumer command.
func Consumer() *cobra.Command {
	c := &consumer{}
	cmd := &cobra.Command{
		Use:   "consumer STREAM [OUTPUT]",
		Short: "Take a stream's frames",
		Long: "Consumer joins a stream, waiting for its producer if need be, and takes its frames.\n\n" +
			"Without an OUTPUT the frames are only counted. It is one of:\n" + describeOutputs() + describeProcessors() + exitCodesHelp,
		Example: "  consumer site.cam0 out.y4m\n" +
			"  consumer site.cam0 - --policy latest | ffplay -\n" +
			"  consumer test --verify --require zero-copy",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) < 1 || len(args) > 2 {
				return fmt.Errorf("it takes a stream's name and perhaps an output, but was given %d arguments", len(args))
			}
			return nil
		},
		RunE: action(func(_ *cobra.Command, args []string) error { return c.consume(args[0], append(args, "")[1]) }),
	}
	fs := cmd.Flags()
	fs.StringVar(&c.policy, "policy", "", "the `POLICY` when this consumer is behind: lossless, drop or latest; by default drop for a live input, else lossless")
	fs.StringVar(&c.group, "group", "", "share the stream with the other consumers in group `NAME`")
	fs.BoolVar(&c.follow, "follow", false, "wait for the next producer instead of ending")
	fs.BoolVar(&c.files.Overwrite, "overwrite", false, "replace an output that exists")
	fs.BoolVar(&c.verify, "verify", false, "check every byte of a pattern that was published with --verify")
	fs.StringSliceVar(&c.process, "process", nil, "pass the frames through these `STAGE`s, separated by commas")
	c.outputFlags.register(fs)
	c.end.register(fs)
	return cmd
}

func (c *consumer) subscribeOptions(output string) ([]stages.SubscribeOption, error) {
	options := []stages.SubscribeOption{stages.Slots(c.slots), stages.Frames(c.frames), stages.Group(c.group)}
	for _, o := range c.shared {
		options = append(options, o)
	}
	if c.policy != "" {
		policy := map[string]stages.SubscribeOption{"lossless": stages.Lossless(), "drop": stages.Drop(), "latest": stages.Latest()}[strings.ToLower(c.policy)]
		if policy == nil {
			return nil, usageError("--policy %s: choose lossless, drop or latest", c.policy)
		}
		options = append(options, policy)
	}
	if err := control.CheckName("group", c.group); err != nil && c.flags.Changed("group") {
		return nil, usageError("%w", err)
	}
	if c.keepsAll(output) {
		options = append(options, stages.KeepAll())
	}
	if c.follow {
		options = append(options, stages.Follow())
	}
	if c.gpu != nil {
		options = append(options, stages.OnGPU(c.gpu.Info().Index))
	}
	return options, nil
}

// keepsAll reports whether the consumer records every frame to a regular file, and has chosen no policy.
func (c *consumer) keepsAll(output string) bool {
	thins := slices.ContainsFunc(c.process, func(text string) bool { return stageName(text) == "every" })
	if output == "" || c.policy != "" || c.group != "" || thins || hasExtension(output, ".png") {
		return false
	}
	return !isPipe(output, os.Stdout)
}

func (c *consumer) consume(stream, output string) (err error) {
	for _, stage := range c.process {
		for word := range strings.SplitSeq(stage, ":") {
			if isKernelFile(word) {
				c.files.Input("the kernel", word)
			}
		}
	}
	if err := c.prepare(stream); err != nil {
		return err
	}
	defer c.close(&err)
	c.onClose(c.files.Close)
	options, err := c.subscribeOptions(output)
	if err != nil {
		return err
	}
	processors, err := c.openProcessors()
	if err != nil {
		return err
	}
	sink, err := c.openOutput(output)
	if err != nil {
		return err
	}
	c.nats.Receiving = true
	nc, graph, err := c.start("consumer", awaitServer)
	if err != nil {
		return err
	}

	if c.piped {
		abort, abandon := context.WithCancelCause(c.abort)
		defer abandon(nil)
		c.abort = abort
		context.AfterFunc(c.drain, func() { sink.abandonIfStuck(abort, abandon) })
	}
	subscriber := stages.Subscribe(nc, stream, options...)
	node := graph.From(subscriber)
	if c.verify {
		node.To(stages.Verify())
	}
	for _, p := range processors {
		node = node.Then(p)
	}
	if sink != nil && c.gpu != nil {
		node = node.Then(stages.ToHost())
	}
	if sink != nil {
		node.To(sink)
	} else if !c.verify || len(processors) > 0 {
		node.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })).Named("discard")
	}

	err = c.run(graph, func() progress {
		r := subscriber.Report()
		if r.Path == nil || r.State == "waiting" {
			return progress{r.Frames, r.Bytes, "waiting for a producer"}
		}
		return progress{r.Frames, r.Bytes, fmt.Sprintf("%s, p99 %s, %v", describeDrops(r.Dropped), micros(r.Latency.P99), r.Path)}
	})
	r := subscriber.Report()
	if n := r.UnderWay(); n > 0 && c.abort.Err() != nil { // a stage that is stuck in a write still has them queued
		r.Dropped[flow.Abandoned.String()] += n
	}
	if finished(err) && r.Path != nil && sink != nil && !sink.written.Load() {
		c.files.KeepNew()
		c.console.Warn("the stream had no frame to write, so no file was replaced")
	}
	return c.conclude(err, summarizeConsumer(r, c.verify && finished(err)), r)
}

func summarizeConsumer(r stages.ConsumerReport, verified bool) []string {
	if r.Path == nil {
		return nil
	}
	first := "received " + describeTotals(r.Frames, r.Bytes, r.Seconds) + ", " + describeDrops(r.Dropped)
	if len(r.GroupDropped) > 0 {
		first += "; its group " + describeDrops(r.GroupDropped)
	}
	if r.Unconfirmed > 0 {
		first += fmt.Sprintf(", %d unconfirmed", r.Unconfirmed)
	}
	if verified {
		first += ", every byte verified"
	}
	lines := []string{first, fmt.Sprintf("  path     %v: %s", r.Path, r.Path.Why)}
	if r.Frames > 0 {
		lines = append(lines, "  latency  "+describeLatency(r.Latency))
	}
	return lines
}
