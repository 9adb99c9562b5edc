// Package e2e tests the commands as real processes.
package e2e

import (
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
)

func TestMain(m *testing.M) { proctest.Main(m) }
