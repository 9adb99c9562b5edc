//go:build linux

package faults

import (
	"cmp"
	"os"
	"time"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/consume"
	"github.com/penstock-go/penstock/internal/cli/produce"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The test program can run as the producer or consumer command. The command then has the race detector if the tests
// do, and a test can replace its set-up timeout.
const (
	commandVariable      = "PENSTOCK_TEST_COMMAND"
	setupTimeoutVariable = "PENSTOCK_TEST_SETUP_TIMEOUT"
)

func (r *rig) ownCommand(name string, args ...string) *proctest.Process {
	// By default the detector changes only the exit code, which a killed process does not have.
	return proctest.Command(r.T, testenv.Must(os.Executable()), args...).Env(commandVariable+"="+name,
		setupTimeoutVariable+"="+cmp.Or(r.setupTimeout, link.SetupTimeout).String(), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
}

func runCommand() {
	link.SetupTimeout = testenv.Must(time.ParseDuration(os.Getenv(setupTimeoutVariable)))
	name := os.Getenv(commandVariable)
	command.Main(either(name == "producer", produce.Command, consume.Command)(name))
}
