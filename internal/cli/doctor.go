package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/doctor"
	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/stages"
)

func init() { subcommands = append(subcommands, doctorCommand) }

// driverPatience is how long a vendor's library may take to answer. Opening eight cold GPUs takes a good part of it.
const driverPatience = time.Minute

type doctorFlags struct {
	linkFlags
	nats                   natsFlags
	serve, peer            string
	save, from             string
	listen, advertise      string
	requirement            string // of the diagnosis: a test's streams have none, so that they find the best path
	json, once, answerOnly bool
	timeout, duration      time.Duration
	factsFile              *outfile.Document // nil without --save
}

func doctorCommand() *cobra.Command {
	d := &doctorFlags{linkFlags: linkFlags{link: "auto"}}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say whether GPUDirect works here, and what to change if not",
		Long: "Doctor gives the best path that this machine has to another host, and the shortest list of changes that would\n" +
			"give zero-copy. It checks the GPUs, the NICs, the bus and this process, and then tries real writes.\n" +
			"It changes nothing, and needs no root. It exits 0 once it has a diagnosis.",
		Example: "  penstock doctor\n" +
			"  penstock doctor --serve rack1    # on one host, with NATS_URL set\n" +
			"  penstock doctor --peer rack1 --memory gpu --require zero-copy    # on the other\n" +
			"  penstock doctor --save facts.json           # for a bug report",
		Args: cobra.NoArgs,
		RunE: action(func(cmd *cobra.Command, _ []string) error {
			if d.answerOnly {
				return doctor.AnswerParent(cmd.Context(), cmd.InOrStdin())
			}
			return d.run(cmd.OutOrStdout())
		}),
	}
	fs := cmd.Flags()
	fs.SortFlags, d.flags = false, fs
	fs.BoolVar(&d.json, "json", false, "write the report as JSON")
	fs.StringVar(&d.requirement, "require", "", "`zero-copy`: exit 3 if the best path is not")
	fs.StringVar(&d.save, "save", "", "keep the facts in `FILE`; they hold the NICs' addresses, but no credentials")
	fs.StringVar(&d.from, "from", "", "diagnose the facts in `FILE` instead of this machine")
	fs.StringVar(&d.memory, "memory", "auto", "`WHERE` rings would live: auto, host or gpu[:N]; by default every GPU is checked")
	fs.StringVar(&d.card, "device", "", "check only the RDMA NIC `NAME[:PORT]`")
	fs.IntVar(&d.gidIndex, "gid-index", 0, "use entry `N` of the NIC's GID table")
	fs.StringVar(&d.serve, "serve", "", "wait under `NAME` for other hosts' tests across the wire")
	fs.BoolVar(&d.once, "once", false, "with --serve, end after the first test")
	fs.StringVar(&d.peer, "peer", "", "test both ways with the host that serves `NAME`")
	fs.DurationVar(&d.timeout, "timeout", 0, "fail after this `TIME` without the other host; by default 30s with --peer, and never with --serve")
	fs.DurationVar(&d.duration, "duration", 2*time.Second, "how long this host sends in a test: a `TIME` up to 30s")
	fs.IntVar(&d.trafficClass, "traffic-class", 0, "the RDMA traffic class in a test, `N` = DSCP×4 + ECN")
	fs.StringVar(&d.listen, "listen", "", "the `HOST[:PORT]` of the tcp link, which is tested if rdma fails")
	fs.StringVar(&d.advertise, "advertise", "", "the `HOST[:PORT]` that the other host dials, if not that")
	d.nats.register(fs)
	fs.BoolVar(&d.answerOnly, "answer-parent", false, "")
	fs.Lookup("answer-parent").Hidden = true
	return cmd
}

// check refuses flags that would have no effect, and turns the rest into a choice.
func (d *doctorFlags) check() (c doctor.Choice, err error) {
	d.flags.Visit(func(f *pflag.Flag) {
		among := func(names string) bool { return strings.Contains(names, " "+f.Name+" ") }
		switch {
		case err != nil:
		case f.Value.String() == "" && among(" save from serve peer "):
			err = usageError("--%s needs a value", f.Name)
		case d.from != "" && !among(" from json require nats "):
			err = usageError("--%s does not go with --from, which diagnoses a run that is over", f.Name)
		case d.serve != "" && among(" peer "):
			err = usageError("give --serve on one host, and --peer on the other")
		case d.serve == "" && among(" once "):
			err = usageError("--once goes with --serve")
		case d.serve+d.peer == "" && among(" timeout duration traffic-class listen advertise "):
			err = usageError("--%s goes with --serve or --peer", f.Name)
		}
	})
	if err != nil {
		return c, err
	}
	if name := d.serve + d.peer; len(name) > doctor.MaxName {
		return c, usageError("the name is %d bytes long: the limit is %d", len(name), doctor.MaxName)
	} else if err := control.CheckName("test", name); err != nil && name != "" {
		return c, usageError("%w", err)
	}
	if d.timeout < 0 || d.duration <= 0 || d.duration > 30*time.Second {
		return c, usageError("--timeout cannot be negative, and --duration must be above 0 and at most 30s")
	}
	if d.requirement != "" && !strings.EqualFold(d.requirement, "zero-copy") {
		return c, usageError("--require %s: the only requirement is zero-copy", d.requirement)
	}
	if d.save == "-" {
		return c, usageError("--save needs a file: standard output has the report")
	}
	var files outfile.Set
	if err = files.Stdout("standard output"); err == nil {
		d.factsFile, err = files.Document("--save", d.save, factsKind)
	}
	if err != nil {
		return c, err
	}
	if c.Device = d.card; d.flags.Changed("gid-index") {
		c.GIDIndex = &d.gidIndex
	}
	kind, number, numbered := strings.Cut(strings.ToLower(d.memory), ":")
	c.Host, c.NeedGPU = kind == "host", kind == "gpu"
	index, bad := strconv.Atoi(number)
	if !c.Host && !c.NeedGPU && kind != "auto" || numbered && (!c.NeedGPU || bad != nil || index < 0) {
		return c, usageError("--memory %s: choose auto, host, gpu or gpu:N", d.memory)
	}
	if numbered {
		c.GPU = &index
	}
	return c, nil
}

func (d *doctorFlags) run(out io.Writer) error {
	choice, err := d.check()
	if err != nil {
		return err
	}
	options, err := d.options()
	if err != nil {
		return err
	}
	ctx, _ := interrupts()
	if d.from != "" {
		facts, err := interrupt.Call(ctx, d.from, func() (*doctor.Facts, error) { return doctor.Load(d.from) })
		if err != nil {
			return fmt.Errorf("--from: %w", err)
		}
		return d.present(ctx, out, facts, d.requirement)
	}

	self, err := os.Executable()
	if err != nil {
		return err
	}
	log := newConsole(slog.LevelInfo).Logger
	natsOptions, err := d.nats.options("penstock doctor", log)
	if err != nil {
		return err
	}
	nc, err := d.nats.Dial(natsOptions)
	server := doctor.NATS{Default: d.nats.URL == "" && errors.Is(err, nats.ErrNoServers)}
	if err == nil {
		defer nc.Close()
		server = doctor.MeasureNATS(nc)
	} else if err = d.nats.Explain(err); d.serve+d.peer != "" {
		return err
	} else {
		server.Error = err.Error()
	}
	facts := doctor.Gather(ctx, sysfs.Open("/"), choice, doctor.Child(driverPatience, self, "doctor", "--answer-parent"))
	facts.NATS = server

	var end *doctor.End
	if d.serve+d.peer != "" && ctx.Err() == nil {
		end = &doctor.End{
			Conn: nc, Name: d.serve + d.peer, Options: options, Window: d.duration, Log: log,
			Publish: []stages.PublishOption{stages.Listen(d.listen), stages.Advertise(d.advertise)},
		}
		if err := d.equip(end, facts); err != nil {
			return errors.Join(d.present(ctx, out, facts, ""), err)
		}
		if d.peer != "" {
			facts.Peer = end.Test(ctx, cmp.Or(d.timeout, 30*time.Second))
		}
	}
	if ctx.Err() != nil {
		return errStopped
	}
	if err := d.present(ctx, out, facts, d.requirement); err != nil || d.serve == "" {
		return err
	}
	return end.Serve(ctx, d.once, d.timeout)
}

// equip gives an end the GPU of the best pair. By now a child has shown which libraries are safe to call.
func (d *doctorFlags) equip(end *doctor.End, facts *doctor.Facts) (err error) {
	if facts.Verbs.Crash != "" {
		end.NoRDMA = "libibverbs was asked for its NICs, and " + facts.Verbs.Crash
	}
	if index := doctor.Diagnose(facts).GPU; index >= 0 {
		end.GPU, err = gpu.Open(index)
	} else if facts.Choice.NeedGPU {
		err = fmt.Errorf("--memory %s: %w, so there is no test across the wire", d.memory, gpu.ErrUnavailable)
	}
	return err
}

func (d *doctorFlags) present(ctx context.Context, out io.Writer, facts *doctor.Facts, require string) (err error) {
	report := doctor.Diagnose(facts)
	if d.json {
		err = printJSON(out, report)
	} else {
		_, err = fmt.Fprint(out, report)
	}
	if d.factsFile != nil {
		text, encodeErr := facts.Encode()
		if encodeErr != nil {
			return encodeErr
		}
		err = errors.Join(err, d.factsFile.Write(ctx, text))
	}
	switch {
	case err != nil:
		return err
	case d.peer != "" && facts.Peer != nil && facts.Peer.Error != "":
		return errors.New(facts.Peer.Error)
	case require != "" && !report.ZeroCopy && report.BestPath.ZeroCopy:
		return &failure{exitUnmet, errors.New("zero-copy is required on a GPU, and there is no usable GPU")}
	case require != "" && !report.ZeroCopy:
		return &failure{exitUnmet, errors.New("zero-copy is required, and the best path is not")}
	}
	return nil
}

// printJSON writes a report for programs. Its texts hold commands, which are left as they are.
func printJSON(out io.Writer, report any) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}
