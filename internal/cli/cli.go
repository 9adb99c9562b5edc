// Package cli is the commands producer, consumer and penstock.
package cli

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/version"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/stages"
)

// The exit codes.
const (
	exitFailed  = 1
	exitUsage   = 2
	exitUnmet   = 3 // a named link or a requirement cannot be met
	exitMissing = 4 // the run finished, but frames that should have been kept are missing
)

const exitCodesHelp = "\nThe exit code is 0 after a clean end, 1 after a failure, 2 for a wrong command line, 3 if --link, --memory or\n" +
	"--require cannot be met, and 4 if the run finished but frames that should have been kept are missing.\n"

// finished reports whether a run with that result got to its end, so that its outputs are complete.
func finished(err error) bool { return err == nil || errors.Is(err, stages.ErrFramesMissing) }

// subcommands holds those of penstock. Each adds itself in its own file.
var subcommands []func() *cobra.Command

// Penstock returns the penstock command.
func Penstock() *cobra.Command {
	root := &cobra.Command{
		Use:     "penstock",
		Short:   "Stream sensor frames between GPUs",
		Long:    "Penstock streams video and radar frames from a GPU on one server to GPUs on others.\nStart with `penstock demo`. The commands `producer` and `consumer` are a stream's two ends.",
		Example: "  penstock demo --watch\n  penstock doctor\n  penstock serve --listen 0.0.0.0",
	}
	produce, consume := Producer(), Consumer()
	produce.Use, consume.Use = "produce STREAM INPUT", "consume STREAM [OUTPUT]"
	produce.Aliases, consume.Aliases = []string{"producer"}, []string{"consumer"}
	root.AddCommand(produce, consume)
	for _, command := range subcommands {
		root.AddCommand(command())
	}
	return root
}

// Main runs a command, and exits.
func Main(cmd *cobra.Command) {
	signal.Ignore(syscall.SIGPIPE) // a closed pipe is an error like any other, with a message
	blankSecrets()
	cmd.SilenceErrors, cmd.SilenceUsage, cmd.Version = true, true, version.String()
	cmd.Flags().Bool("version", false, "print the version") // cobra's own would take -v
	addCompletion(cmd)
	ran, err := cmd.ExecuteC()
	if err == nil {
		os.Exit(0)
	}
	code := exitUsage
	if f, ok := errors.AsType[*failure](err); ok {
		code = f.code
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", ran.Name(), err)
	if code == exitUsage {
		fmt.Fprintf(os.Stderr, "Run '%s --help' for usage.\n", ran.CommandPath())
	}
	os.Exit(code)
}

// A failure is an error with its exit code. One without is cobra's, and so about usage.
type failure struct {
	code int
	error
}

func (f *failure) Unwrap() error { return f.error }

func usageError(format string, args ...any) error {
	return &failure{exitUsage, fmt.Errorf(format, args...)}
}

// action adapts a command's body to cobra, and gives its error an exit code.
func action(body func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		err := body(cmd, args)
		if _, coded := errors.AsType[*failure](err); err == nil || coded {
			return err
		}
		if _, refused := errors.AsType[outfile.Refusal](err); refused {
			return &failure{exitUsage, err}
		}
		if errors.Is(err, stages.ErrNoPath) || errors.Is(err, gpu.ErrUnavailable) {
			return &failure{exitUnmet, err}
		}
		if errors.Is(err, stages.ErrFramesMissing) {
			return &failure{exitMissing, err}
		}
		return &failure{exitFailed, err}
	}
}
