package cli

import (
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/audit"
	"github.com/penstock-go/penstock/internal/cli/command"
)

func auditCommand() *cobra.Command {
	duration := 3 * time.Second
	var asJSON bool
	var require string
	cmd := &cobra.Command{
		Use:   "audit PID",
		Short: "Count how often a running process copies its payload",
		Long: "Audit uses eBPF to watch a producer, a consumer or any program with Penstock streams for a few seconds. It counts the\n" +
			"bytes that go through read, write, send and receive calls and through CUDA's copies, and compares them with the\n" +
			"payload that was streamed meanwhile. It needs root, or the capabilities BPF, PERFMON and SYS_PTRACE.",
		Example: "  sudo penstock audit $(pidof consumer)\n  sudo penstock audit 4711 --json --require zero-copy",
		Args:    command.Args(1, 1, "one process ID"),
		RunE: command.Action(func(args []string) error {
			pid, err := strconv.ParseInt(args[0], 10, 32)
			if err != nil || pid < 1 {
				return command.Usagef("%q is not a process ID; pidof finds one by name", args[0])
			}
			if int(pid) == os.Getpid() {
				return command.Usagef("%d is this audit itself", pid)
			}
			drain, _ := command.Interrupts()
			report, err := audit.Run(drain, int(pid), duration)
			if err == nil {
				err = printReport(report, asJSON)
			}
			if err == nil && require != "" && report.Verdict != audit.ZeroCopy {
				return command.Unmetf("zero-copy is required, and the audit did not show it")
			}
			return err
		}),
	}
	f := command.NewFlags(cmd)
	command.Number(f, &duration, "duration", 100*time.Millisecond, time.Hour, "watch for this `TIME`, up to 1h; an interrupt ends the audit sooner")
	f.BoolVar(&asJSON, "json", false, "write the report as JSON")
	f.Choice(&require, "require", []string{"zero-copy"}, "exit 3 unless the verdict is `zero-copy`")
	return cmd
}
