package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/doctor"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/stageopts"
	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// driverTimeout is how long a vendor's library may take to answer. Opening eight cold GPUs takes much of it.
const driverTimeout = time.Minute

var (
	factsKind     = outfile.Kind{Name: "doctor's facts", Matches: command.HasJSONKeys("PenstockDoctorFacts")}
	bugReportKind = outfile.Kind{Name: "doctor's report", Matches: doctor.IsBugReport}
)

type doctorFlags struct {
	flags                  *command.Flags
	memory                 command.Memory
	serve, peer            string
	save, report, from     string
	require                string // applies to the diagnosis only, so that a test's streams still find the best path
	json, once, answerOnly bool
	timeout, duration      time.Duration
	factsFile, reportFile  *outfile.Document // nil without --save, and without --report
}

func doctorCommand() *cobra.Command {
	d := &doctorFlags{duration: 2 * time.Second}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say whether GPUDirect works here, and what to change if not",
		Long: "Doctor reports the best path that this machine has to another host, and the shortest list of changes that would\n" +
			"give zero-copy. It checks the GPUs, the NICs, the bus and this process, and then tries real writes.\n" +
			"It changes nothing, and needs no root. It exits 0 once it has a diagnosis.",
		Example: "  penstock doctor\n" +
			"  penstock doctor --serve rack1    # on one host, with NATS_URL set\n" +
			"  penstock doctor --peer rack1 --memory gpu --require zero-copy    # on the other\n" +
			"  penstock doctor --peer rack1 --report report.txt    # every mode and both hosts, for a bug report",
		Args: cobra.NoArgs,
		RunE: command.Action(func([]string) error {
			if d.answerOnly {
				return doctor.AnswerParent(context.Background(), os.Stdin)
			}
			return d.run()
		}),
	}
	f := command.NewFlags(cmd)
	option := func(o *config.Option, help string) {
		f.Options(o)
		f.Lookup(o.Name).Usage = help
	}
	f.BoolVar(&d.json, "json", false, "write the report as JSON")
	f.Choice(&d.require, "require", []string{"zero-copy"}, "exit 3 unless the best path is `zero-copy`")
	f.StringVar(&d.save, "save", "", "save the facts about this machine in `FILE`; they include the NICs' addresses, but no credentials")
	f.StringVar(&d.report, "report", "", "write a report for a bug, with no credentials, to `FILE`; with --peer it covers both hosts, and every mode is tried")
	f.StringVar(&d.from, "from", "", "diagnose the facts or the report saved in `FILE` instead of this machine")
	f.Memory(&d.memory, "`WHERE` rings would be: host or gpu[:N]; the default, auto, checks every GPU")
	option(config.Device, "check only the RDMA NIC `NAME[:PORT]`")
	f.Options(config.GIDIndex, config.PKey, config.ServiceLevel, config.RDMAMode)
	f.StringVar(&d.serve, "serve", "", "wait for other hosts to run a test with --peer `NAME`")
	f.BoolVar(&d.once, "once", false, "with --serve, end after the first test")
	f.StringVar(&d.peer, "peer", "", "test both directions with the host that runs --serve `NAME`")
	command.Number(f, &d.timeout, "timeout", 0, config.NoLimit, "fail after this `TIME` without the other host; by default 30s with --peer, and never with --serve")
	command.Number(f, &d.duration, "duration", time.Nanosecond, 30*time.Second, "how long this host sends in a test: a `TIME` up to 30s")
	option(config.TrafficClass, "the RDMA traffic class in a test, `N` = DSCP×4 + ECN")
	option(config.Listen, "the `HOST[:PORT]` on which the tcp link listens; that link is tested if rdma fails")
	option(config.Advertise, "the `HOST[:PORT]` that the other host dials, if that differs from --listen")
	f.Options(config.NATSOptions...)
	f.BoolVar(&d.answerOnly, "answer-parent", false, "")
	f.Lookup("answer-parent").Hidden = true
	d.flags = f
	return cmd
}

// check refuses flags that would have no effect, and returns the memory and the NIC that the user chose.
func (d *doctorFlags) check() (c doctor.Choice, err error) {
	d.flags.Visit(func(f *pflag.Flag) {
		among := func(names string) bool { return strings.Contains(names, " "+f.Name+" ") }
		switch {
		case err != nil:
		case f.Value.String() == "" && among(" save report from serve peer "):
			err = command.Usagef("--%s needs a value", f.Name)
		case d.from != "" && !among(" from json require nats report "):
			err = command.Usagef("--%s does not go with --from, which diagnoses saved facts", f.Name)
		case d.serve != "" && among(" peer "):
			err = command.Usagef("give --serve on one host, and --peer on the other")
		case d.serve != "" && among(" report "):
			err = command.Usagef("give --report with --peer, on the other host: its report covers this host too")
		case f.Value.String() == "-" && among(" save report "):
			err = command.Usagef("--%s needs a file: standard output has the diagnosis", f.Name)
		case d.serve == "" && among(" once "):
			err = command.Usagef("--once goes with --serve")
		case d.serve+d.peer == "" && among(" timeout duration traffic-class listen advertise "):
			err = command.Usagef("--%s goes with --serve or --peer", f.Name)
		}
	})
	if err != nil {
		return c, err
	}
	name := d.serve + d.peer
	if len(name) > doctor.MaxName {
		return c, command.Usagef("the name is %d bytes long: the limit is %d", len(name), doctor.MaxName)
	}
	if err := command.CheckName("test", name); err != nil && name != "" {
		return c, err
	}
	var files outfile.Set
	if err = files.Stdout("standard output"); err == nil {
		d.factsFile, err = files.Document("--save", d.save, factsKind)
	}
	if err == nil {
		d.reportFile, err = files.Document("--report", d.report, bugReportKind)
	}
	v := d.flags.Values
	c = doctor.Choice{
		Host: d.memory.Host, NeedGPU: d.memory.GPU, GPU: d.memory.Index, Device: config.Get[string](v, config.Device),
		RDMAMode: strings.TrimPrefix(config.Get[string](v, config.RDMAMode), "auto"),
		PKey:     config.Get[int](v, config.PKey), ServiceLevel: config.Get[int](v, config.ServiceLevel),
	}
	if d.flags.Values.Has(config.GIDIndex) {
		c.GIDIndex = new(config.Get[int](d.flags.Values, config.GIDIndex))
	}
	return c, err
}

func (d *doctorFlags) run() error {
	choice, err := d.check()
	if err != nil {
		return err
	}
	ctx, _ := command.Interrupts()
	if d.from != "" {
		facts, err := interrupt.Call(ctx, d.from, func() (*doctor.Facts, error) { return doctor.Load(d.from) })
		if err != nil {
			return fmt.Errorf("--from: %w", err)
		}
		return d.present(ctx, facts, d.require != "")
	}

	self, err := os.Executable()
	if err != nil {
		return err
	}
	log := command.NewConsole(slog.LevelInfo).Logger
	client := natsclient.Config{Name: "penstock doctor", Log: log}
	if err := client.Load(d.flags.Values, os.Getenv); err != nil {
		return err
	}
	nc, err := client.Dial()
	server := doctor.NATS{Default: client.URL == "" && errors.Is(err, nats.ErrNoServers)}
	switch {
	case err == nil:
		defer nc.Close()
		server = doctor.MeasureNATS(nc)
	case d.serve+d.peer != "":
		return err
	default:
		server.Error = err.Error()
	}
	facts := doctor.Gather(ctx, sysfs.Open("/"), choice, doctor.Child(driverTimeout, self, "doctor", "--answer-parent"))
	facts.NATS = server

	var end *doctor.End
	if d.serve+d.peer != "" && ctx.Err() == nil {
		end = &doctor.End{
			Conn: nc, Name: d.serve + d.peer, Facts: facts, Thorough: d.report != "", Window: d.duration, Log: log,
			Options: stageopts.Shared(d.flags.Values), Publish: stageopts.Publish(d.flags.Values),
		}
		if err := d.openGPU(end, facts); err != nil {
			return errors.Join(d.present(ctx, facts, false), err)
		}
		if d.peer != "" {
			facts.Peer = end.Test(ctx, cmp.Or(d.timeout, 30*time.Second))
		}
	}
	if ctx.Err() != nil {
		return command.ErrInterrupted
	}
	if err := d.present(ctx, facts, d.require != ""); err != nil || d.serve == "" {
		return err
	}
	return end.Serve(ctx, d.once, d.timeout)
}

// openGPU gives a test the GPU of the best GPU and NIC pair. A child process has already opened it without a crash.
func (d *doctorFlags) openGPU(end *doctor.End, facts *doctor.Facts) (err error) {
	if index := doctor.Diagnose(facts).GPU; index >= 0 {
		end.GPU, err = gpu.Open(index)
	} else if facts.Choice.NeedGPU {
		err = fmt.Errorf("--memory %s: %w, so there is no test with the other host", d.memory, gpu.ErrUnavailable)
	}
	return err
}

func (d *doctorFlags) present(ctx context.Context, facts *doctor.Facts, requireZeroCopy bool) error {
	report := doctor.Diagnose(facts)
	write := func(file *outfile.Document, encode func() ([]byte, error)) error {
		if file == nil {
			return nil
		}
		text, err := encode()
		if err != nil {
			return err
		}
		return file.Write(ctx, text)
	}
	err := errors.Join(printReport(report, d.json), write(d.factsFile, facts.Encode), write(d.reportFile, facts.BugReport))
	switch {
	case err != nil:
		return err
	case d.peer != "" && facts.Peer != nil && facts.Peer.Error != "":
		return errors.New(facts.Peer.Error)
	case requireZeroCopy && !report.ZeroCopy && report.BestPath.ZeroCopy:
		return command.Unmetf("zero-copy is required on a GPU, and there is no usable GPU")
	case requireZeroCopy && !report.ZeroCopy:
		return command.Unmetf("zero-copy is required, and the best path is not zero-copy")
	}
	return nil
}
