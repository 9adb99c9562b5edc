package cli

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/cli/bench"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

type benchmark struct {
	bench.Plan
	flags            *command.Flags
	memory           command.Memory
	serve, peer      string
	svg, cpuProfile  string
	json, withParent bool
	compare          bool

	chartFile, profileFile *outfile.Document // nil if not asked for
}

const chartTitle = "Penstock into "

// A chart or a profile may replace an earlier file of its kind, and no other file.
var (
	chartKind = outfile.Kind{Name: "a benchmark's chart", Matches: func(b []byte) bool {
		return bytes.HasPrefix(b, []byte("<svg ")) && bytes.Contains(b, []byte(">"+chartTitle))
	}}
	profileKind = outfile.Kind{Name: "a CPU profile", Matches: isCPUProfile}
)

// isCPUProfile looks for the sample's type and unit in the profile's string table.
func isCPUProfile(contents []byte) bool {
	unzipped, err := gzip.NewReader(bytes.NewReader(contents))
	if err != nil {
		return false
	}
	profile, err := io.ReadAll(io.LimitReader(unzipped, 64<<20))
	return err == nil && bytes.Contains(profile, []byte("2\x03cpu2\x0bnanoseconds"))
}

func benchCommand() *cobra.Command {
	b := &benchmark{Plan: bench.Plan{Pass: time.Second}}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure rate and latency, on this host or between two",
		Long: "Bench streams frames of each size between two processes, in three passes. The first runs at full speed, and measures\n" +
			"the rate. The second runs at a fixed rate, and measures latency from when each frame was due. The third verifies every byte.",
		Example: "  penstock bench --link tcp --svg chart.svg\n" +
			"  penstock bench --compare        (direct against staged, through this host's NIC)\n" +
			"  penstock bench --serve rack1    (on the sending host, with NATS_URL set)\n" +
			"  penstock bench --peer rack1     (on the receiving host)",
		Args: cobra.NoArgs,
		RunE: command.Action(func([]string) error { return b.run() }),
	}
	f := command.NewFlags(cmd)
	f.IntSliceVar(&b.Sizes, "sizes", []int{4096, 65536, 1048576, 3110400, 12441600}, "the frame sizes in `BYTES`, separated by commas")
	command.Number(f, &b.Pass, "duration", 10*time.Millisecond, time.Hour, "the `TIME` that each pass lasts")
	command.Number(f, &b.FPS, "fps", 1, 1e7, "measure latency at `R` frames a second; by default half the measured rate, up to 1000")
	f.BoolVar(&b.json, "json", false, "print the results as JSON")
	f.BoolVar(&b.compare, "compare", false, "measure the rdma link with each GPU ring both direct and staged, and say which is faster")
	f.StringVar(&b.svg, "svg", "", "also write a chart of the results to `FILE`")
	f.StringVar(&b.serve, "serve", "", "send frames to any host that runs --peer `NAME`, until interrupted")
	f.StringVar(&b.peer, "peer", "", "receive the frames from the host that runs --serve `NAME`")
	f.StringVar(&b.cpuProfile, "cpu-profile", "", "write Go CPU profiles to `PREFIX`.producer and PREFIX.consumer")
	f.BoolVar(&b.withParent, "with-parent", false, "end when standard input does")
	f.StringVar(&b.Only, "only", "", "for the scripts in lab: run only this `PASS`, with --json and --fps")
	f.Lookup("with-parent").Hidden, f.Lookup("only").Hidden = true, true
	f.Memory(&b.memory, command.MemoryHelp)
	f.Options(config.PathOptions...)
	f.Options(config.SharedRing)
	f.Options(config.NATSOptions...)
	b.flags = f
	cmd.MarkFlagsMutuallyExclusive("serve", "peer")
	return cmd
}

func (b *benchmark) check() error {
	for _, n := range b.Sizes {
		if n < 1 || n > gpuring.MaxSlotSize {
			return command.Usagef("--sizes %d: a frame holds from 1 byte to 1 GiB", n)
		}
	}
	switch {
	case len(b.Sizes) < 1 || len(b.Sizes) > 64:
		return command.Usagef("--sizes: give from 1 to 64 sizes")
	case b.Only != "" && (!b.json || b.FPS == 0 || b.svg != ""):
		return command.Usagef("--only needs --json and --fps, and makes no chart")
	case b.compare && b.serve != "":
		return command.Usagef("give --compare with --peer, on the other host")
	case b.compare && (b.svg != "" || b.Only != "" || slices.Contains([]string{"local", "tcp"}, config.Get[string](b.flags.Values, config.Link))):
		return command.Usagef("--compare runs every pass on the rdma link, and makes no chart: leave out --link and --svg")
	case b.serve+b.peer == "" && b.flags.Changed("nats"):
		return command.Usagef("--nats needs --serve or --peer: on one host the benchmark starts a server of its own")
	case b.serve+b.peer != "":
		return command.CheckName("benchmark", b.serve+b.peer)
	}
	return nil
}

func (b *benchmark) reserveFiles() (err error) {
	var files outfile.Set
	if err := files.Stdout("standard output"); err != nil {
		return err
	}
	if b.chartFile, err = files.Document("--svg", b.svg, chartKind); err != nil || b.cpuProfile == "" {
		return err
	}
	if b.peer == "" { // on one host, the sending process writes this one
		b.profileFile, err = files.Document("--cpu-profile", b.cpuProfile+".producer", profileKind)
	}
	if err == nil && b.serve == "" {
		b.profileFile, err = files.Document("--cpu-profile", b.cpuProfile+".consumer", profileKind)
	}
	return err
}

func (b *benchmark) run() (err error) {
	if err := cmp.Or(b.check(), b.flags.Values.Check()); err != nil {
		return err
	}
	if err := b.reserveFiles(); err != nil {
		return err
	}
	console := command.NewConsole(slog.LevelError) // the results give the reason for each fallback
	if b.serve != "" && !b.withParent {
		console = command.NewConsole(slog.LevelInfo)
	}
	end := bench.End{Options: b.flags.Values, Logger: console.Logger}
	if end.GPU, err = b.memory.Open(console.Logger); err != nil {
		return err
	}
	ctx, _ := command.Interrupts()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if b.withParent {
		go func() { _, _ = io.Copy(io.Discard, os.Stdin); stop(nil) }()
	}
	client := natsclient.Config{Name: "penstock bench", Log: console.Logger}
	settings, getenv := b.flags.Values, os.Getenv
	if b.serve+b.peer == "" { // both ends run on this host, with a server of their own
		settings, getenv = config.NewValues(config.Flags), func(string) string { return "" }
		server, err := natsd.StartPrivate("127.0.0.1", 0, slog.Default())
		if err != nil {
			return err
		}
		defer server.Shutdown()
		b.peer, b.Kernel, client.URL = "bench", true, server.ClientURL()
		finish, err := b.startSender(client.URL, stop)
		if err != nil {
			return err
		}
		defer finish()
	}
	if err := client.Load(settings, getenv); err != nil {
		return err
	}
	nc, err := client.DialOrWait(ctx, 0)
	if err != nil {
		return err
	}
	defer nc.Close()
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
		console.SetStatus(fmt.Sprintf("%s%s %s: %s", strings.Repeat("█", filled), strings.Repeat("░", width-filled), size.String(b.Sizes[done*len(b.Sizes)/total]), pass))
	}
	if b.compare {
		b.Kernel = false
		comparison, err := end.Compare(ctx, b.Plan)
		console.SetStatus("")
		if ctx.Err() != nil {
			err = fmt.Errorf("stopped early: %w", context.Cause(ctx))
		}
		if len(comparison.Variants) == 0 {
			return err
		}
		return errors.Join(err, printReport(comparison, b.json))
	}
	results, err := end.Measure(ctx, b.Plan)
	console.SetStatus("")
	if ctx.Err() != nil {
		err = fmt.Errorf("stopped early: %w", context.Cause(ctx))
	}
	if len(results) == 0 {
		return err
	}
	report := benchReport{"host memory", results}
	if end.GPU != nil {
		report.Memory = end.GPU.Info().Name
	}
	if b.chartFile != nil {
		err = errors.Join(err, b.chartFile.Write(ctx, []byte(bench.Chart(chartTitle+report.Memory, results))))
	}
	return errors.Join(err, printReport(report, b.json))
}

// startSender runs the sending end of a benchmark on this host, as a process with this one's path flags. If that
// fails, it calls failed. Calling finish ends the process cleanly, so that it writes its profile.
func (b *benchmark) startSender(url string, failed func(error)) (finish func(), err error) {
	args := []string{"bench", "--serve", b.peer, "--nats", url, "--with-parent", "--cpu-profile", b.cpuProfile, "--memory", b.memory.String()}
	for _, o := range config.PathOptions {
		for _, value := range config.All[any](b.flags.Values, o) {
			args = append(args, fmt.Sprintf("--%s=%v", o.Name, value))
		}
	}
	stdin, keepOpen, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	var sender sync.WaitGroup
	sender.Go(func() {
		defer stdin.Close()
		if err := runSelf(context.Background(), stdin, nil, args...); err != nil {
			failed(err)
		}
	})
	return func() { keepOpen.Close(); sender.Wait() }, nil
}

type benchReport struct {
	Memory  string         `json:"memory"`
	Results []bench.Result `json:"results"`
}

func (report benchReport) String() string {
	var b strings.Builder
	last := report.Results[len(report.Results)-1]
	fmt.Fprintf(&b, "Into %s: %v\n  %s\n\n", report.Memory, last.Path, last.Path.Why)
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	row := func(cells ...string) { fmt.Fprintln(table, strings.Join(cells, "\t")+"\t") }
	heads := []string{"Frame", "Rate", "Frames/s", "CPU s/GB", "Offered/s", "p50", "p99", "Worst", "Verified"}
	if last.KernelLatency != nil {
		heads = append(heads, "p50 to a kernel's end")
	}
	row(heads...)
	for _, r := range report.Results {
		cells := []string{
			size.String(r.FrameBytes), command.DecimalBytes(r.BytesPerSecond) + "/s", fmt.Sprintf("%.0f", r.FramesPerSecond), fmt.Sprintf("%.3g", r.CPUPerGB),
			fmt.Sprintf("%.0f", r.Offered), command.Micros(r.Latency.P50), command.Micros(r.Latency.P99), command.Micros(r.Latency.Max), fmt.Sprint(r.Verified),
		}
		if r.KernelLatency != nil {
			cells = append(cells, command.Micros(r.KernelLatency.P50))
		}
		row(cells...)
	}
	table.Flush()
	if last.Latency.Uncorrected {
		b.WriteString("\nThe latencies are uncorrected: they include the offset between the two hosts' clocks.\n")
	} else if bound := last.Latency.ClockError; bound != nil && *bound > 0 {
		fmt.Fprintf(&b, "\nThe two hosts' clocks are known to within %s.\n", command.Micros(*bound))
	}
	return b.String()
}
