package e2e

import (
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
)

// LD_BIND_NOW asks the loader for what -ldflags=-bindnow does, and needs no second build.
func TestCommandsStartWithEverySymbolBound(t *testing.T) {
	for _, name := range []string{"producer", "consumer", "penstock"} {
		proctest.Command(t, name, "--help").Env("LD_BIND_NOW=1").Start().Exits(0)
	}
}
