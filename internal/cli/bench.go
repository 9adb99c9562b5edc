package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/pprof"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/cli/bench"
	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

type benchmark struct {
	linkFlags
	bench.Plan
	nats             natsFlags
	serve, peer      string
	svg, cpuProfile  string
	json, withParent bool

	chartFile, profileFile *outfile.Document // nil if not asked for
}

func init() { subcommands = append(subcommands, benchCommand) }

func benchCommand() *cobra.Command {
	b := &benchmark{}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure rate and latency, on this host or between two",
		Long: "Bench streams frames of each size between two processes, three times: flat out for the rate, at a fixed\n" +
			"offered rate for the latency from when each frame was due, and with every byte verified.",
		Example: "  penstock bench --link tcp --svg chart.svg\n" +
			"  penstock bench --serve rack1    (on the sending host, with NATS_URL set)\n" +
			"  penstock bench --peer rack1     (on the receiving host)",
		Args: cobra.NoArgs,
		RunE: action(func(cmd *cobra.Command, _ []string) error { return b.run(cmd.OutOrStdout()) }),
	}
	fs := cmd.Flags()
	fs.SortFlags = false
	fs.IntSliceVar(&b.Sizes, "sizes", []int{4096, 65536, 1048576, 3110400, 12441600}, "the frame sizes in `BYTES`, separated by commas")
	fs.DurationVar(&b.Pass, "duration", time.Second, "the `TIME` that each pass lasts")
	fs.Float64Var(&b.FPS, "fps", 0, "offer `R` frames a second for latency; by default half the measured rate, up to 1000")
	fs.BoolVar(&b.json, "json", false, "print the results as JSON")
	fs.StringVar(&b.svg, "svg", "", "also draw them in `FILE`")
	fs.StringVar(&b.serve, "serve", "", "send frames to whoever runs --peer `NAME`, until interrupted")
	fs.StringVar(&b.peer, "peer", "", "take the frames from the host that runs --serve `NAME`")
	fs.StringVar(&b.cpuProfile, "cpu-profile", "", "write Go CPU profiles to `PREFIX`.producer and .consumer")
	fs.BoolVar(&b.withParent, "with-parent", false, "end when standard input does")
	_ = fs.MarkHidden("with-parent")
	b.register(fs)
	b.nats.register(fs)
	cmd.MarkFlagsMutuallyExclusive("serve", "peer")
	return cmd
}

func (b *benchmark) check() error {
	for _, n := range b.Sizes {
		if n < 1 || n > gpuring.MaxSlotSize {
			return usageError("--sizes %d: a frame holds from 1 byte to 1 GiB", n)
		}
	}
	switch {
	case len(b.Sizes) < 1 || len(b.Sizes) > 64:
		return usageError("--sizes: give from 1 to 64")
	case b.Pass < 10*time.Millisecond || b.Pass > time.Hour:
		return usageError("--duration %v: it must be from 10ms to 1h", b.Pass)
	case b.flags.Changed("fps") && !(b.FPS >= 1 && b.FPS <= 1e7):
		return usageError("--fps %v: it must be from 1 to 10 million", b.FPS)
	case b.serve+b.peer == "" && b.flags.Changed("nats"):
		return usageError("--nats needs --serve or --peer: on one host the benchmark starts a server of its own")
	case b.serve+b.peer != "":
		if err := control.CheckName("benchmark", b.serve+b.peer); err != nil {
			return usageError("%w", err)
		}
	}
	return nil
}

func (b *benchmark) claimFiles() (err error) {
	var files outfile.Set
	if err := files.Stdout("standard output"); err != nil {
		return err
	}
	if b.chartFile, err = files.Document("--svg", b.svg, chartKind); err != nil || b.cpuProfile == "" {
		return err
	}
	if b.peer == "" { // on one host, the serving process writes this one
		b.profileFile, err = files.Document("--cpu-profile", b.cpuProfile+".producer", profileKind)
	}
	if err == nil && b.serve == "" {
		b.profileFile, err = files.Document("--cpu-profile", b.cpuProfile+".consumer", profileKind)
	}
	return err
}

func (b *benchmark) run(out io.Writer) (err error) {
	if err := b.check(); err != nil {
		return err
	}
	if err := b.claimFiles(); err != nil {
		return err
	}
	console := newConsole(slog.LevelError) // the results give the reason for each step down
	if b.serve != "" && !b.withParent {
		console = newConsole(slog.LevelInfo)
	}
	end := bench.End{Slots: b.slots, Logger: console.Logger}
	if end.Options, err = b.options(); err != nil {
		return err
	}
	if end.GPU, err = b.device(console.Logger); err != nil {
		return err
	}
	ctx, _ := interrupts()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if b.withParent {
		go func() { _, _ = io.Copy(io.Discard, os.Stdin); stop(nil) }()
	}
	if b.Kernel = b.serve+b.peer == ""; b.Kernel {
		finish, err := b.startOtherEnd(stop)
		if err != nil {
			return err
		}
		defer finish()
	}
	nc, disconnect, err := b.nats.connect(ctx, "penstock bench", awaitServer, 0, console.Logger)
	if err != nil {
		return err
	}
	defer disconnect()
	end.Stream = control.Stream{Conn: nc, Name: b.serve + b.peer}
	if b.profileFile != nil {
		var profile bytes.Buffer
		if err := pprof.StartCPUProfile(&profile); err != nil {
			return err
		}
		defer func() {
			pprof.StopCPUProfile()
			err = errors.Join(err, b.profileFile.Write(ctx, profile.Bytes()))
		}()
	}
	if b.serve != "" {
		console.Info("serving: run `penstock bench --peer " + b.serve + "` on the other host")
		return end.Serve(ctx)
	}

	b.Progress = func(done, total int, pass string) {
		const width = 30
		filled := width * done / total
		console.show(fmt.Sprintf("%s%s %s: %s", strings.Repeat("█", filled), strings.Repeat("░", width-filled), size.String(b.Sizes[done*len(b.Sizes)/total]), pass))
	}
	results, err := end.Measure(ctx, b.Plan)
	if console.show(""); ctx.Err() != nil {
		err = fmt.Errorf("stopped early: %w", context.Cause(ctx))
	}
	if len(results) == 0 {
		return err
	}
	memory := "host memory"
	if end.GPU != nil {
		memory = end.GPU.Info().Name
	}
	return errors.Join(err, b.present(ctx, out, memory, results))
}

// startOtherEnd starts a NATS server, and a serving process with this one's link flags.
func (b *benchmark) startOtherEnd(failed func(error)) (finish func(), err error) {
	server, err := natsd.StartPrivate("127.0.0.1", 0, slog.Default())
	if err != nil {
		return nil, err
	}
	b.peer, b.nats = "bench", natsFlags{Config: natsclient.Config{URL: server.ClientURL()}, ignoreEnvironment: true}
	args := []string{"bench", "--serve", b.peer, "--nats", server.ClientURL(), "--with-parent", "--cpu-profile", b.cpuProfile}
	shared := pflag.NewFlagSet("", pflag.ContinueOnError)
	new(linkFlags).register(shared)
	b.flags.Visit(func(f *pflag.Flag) {
		if shared.Lookup(f.Name) == nil {
			return
		}
		value := f.Value.String()
		if list, ok := f.Value.(pflag.SliceValue); ok { // String adds brackets, which the flag does not parse
			value = strings.Join(list.GetSlice(), ",")
		}
		args = append(args, "--"+f.Name+"="+value)
	})
	child, err := selfCommand(context.Background(), args...)
	var log bytes.Buffer
	var tether io.Closer
	if err == nil {
		child.Stderr = &log
		tether, err = child.StdinPipe()
	}
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		server.Shutdown()
		return nil, err
	}
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		if err := child.Wait(); err != nil {
			failed(fmt.Errorf("the serving process failed (%w): %s", err, strings.TrimSpace(log.String())))
		}
	}()
	return func() { tether.Close(); <-exited; server.Shutdown() }, nil
}

func (b *benchmark) present(ctx context.Context, out io.Writer, memory string, results []bench.Result) (err error) {
	if b.chartFile != nil {
		err = b.chartFile.Write(ctx, []byte(bench.Chart(chartTitle+memory, results)))
	}
	if b.json {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return errors.Join(err, encoder.Encode(map[string]any{"memory": memory, "results": results}))
	}
	last := results[len(results)-1]
	fmt.Fprintf(out, "Into %s: %v\n  %s\n\n", memory, last.Path, last.Path.Why)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	row := func(cells ...string) { fmt.Fprintln(table, strings.Join(cells, "\t")+"\t") }
	heads := []string{"Frame", "Rate", "Frames/s", "CPU s/GB", "Offered/s", "p50", "p99", "Worst", "Verified"}
	if last.KernelLatency != nil {
		heads = append(heads, "p50 to a kernel's end")
	}
	row(heads...)
	for _, r := range results {
		cells := []string{
			size.String(r.FrameBytes), decimalBytes(r.BytesPerSecond) + "/s", fmt.Sprintf("%.0f", r.FramesPerSecond), fmt.Sprintf("%.3g", r.CPUPerGB),
			fmt.Sprintf("%.0f", r.Offered), micros(r.Latency.P50), micros(r.Latency.P99), micros(r.Latency.Max), fmt.Sprint(r.Verified),
		}
		if r.KernelLatency != nil {
			cells = append(cells, micros(r.KernelLatency.P50))
		}
		row(cells...)
	}
	err = errors.Join(err, table.Flush())
	if last.Latency.Uncorrected {
		fmt.Fprintln(out, "\nThe latencies are uncorrected: they include the offset between the two hosts' clocks.")
	} else if bound := last.Latency.ClockError; bound != nil && *bound > 0 {
		fmt.Fprintf(out, "\nThe two hosts' clocks are known to within %s.\n", micros(*bound))
	}
	return err
}
