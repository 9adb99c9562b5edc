package cli

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/audit"
)

func init() { subcommands = append(subcommands, auditCommand) }

func auditCommand() *cobra.Command {
	var duration time.Duration
	var asJSON bool
	var require string
	cmd := &cobra.Command{
		Use:   "audit PID",
		Short: "Count, from outside, how often a running process copies its payload",
		Long: "Audit watches a producer, a consumer or any program with Penstock streams for a few seconds, by eBPF. It counts the\n" +
			"bytes that go through read, write, send and receive calls and through CUDA's copies, and sets them against the\n" +
			"payload that was streamed meanwhile. It needs root, or the capabilities BPF, PERFMON and SYS_PTRACE.",
		Example: "  sudo penstock audit $(pidof consumer)\n  sudo penstock audit 4711 --json --require zero-copy",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("it takes the number of one process, but was given %d arguments", len(args))
			}
			return nil
		},
		RunE: action(func(cmd *cobra.Command, args []string) error {
			pid, err := strconv.ParseInt(args[0], 10, 32)
			switch {
			case err != nil || pid < 1:
				return usageError("%q is not the number of a process; pidof finds one by its name", args[0])
			case int(pid) == os.Getpid():
				return usageError("%d is this audit itself", pid)
			case duration < 100*time.Millisecond || duration > time.Hour:
				return usageError("--duration %v: it must be from 100ms to 1h", duration)
			case require != "" && !strings.EqualFold(require, "zero-copy"):
				return usageError("--require %s: the only requirement is zero-copy", require)
			}
			drain, _ := interrupts()
			report, err := audit.Run(drain, int(pid), duration)
			if err == nil && asJSON {
				err = printJSON(cmd.OutOrStdout(), report)
			} else if err == nil {
				_, err = fmt.Fprint(cmd.OutOrStdout(), report)
			}
			if err == nil && require != "" && report.Verdict != audit.ZeroCopy {
				return &failure{exitUnmet, errors.New("zero-copy is required, and the audit did not show it")}
			}
			return err
		}),
	}
	cmd.Flags().DurationVar(&duration, "duration", 3*time.Second, "watch for this `TIME`, up to 1h; an interrupt ends it sooner")
	cmd.Flags().BoolVar(&asJSON, "json", false, "write the report as JSON")
	cmd.Flags().StringVar(&require, "require", "", "`zero-copy`: exit 3 unless that is the verdict")
	return cmd
}
