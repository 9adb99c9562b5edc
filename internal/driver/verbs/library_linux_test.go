//go:build cgo

package verbs

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// This needs libibverbs, but no NIC.
func TestTheInstalledLibraryBindsAndAnswers(t *testing.T) {
	driver, err := system()
	if err != nil && strings.Contains(err.Error(), "libibverbs is missing:") {
		testenv.Missing(t, testenv.Tools, err)
	}
	testenv.NoError(t, err)
	if _, err := driver.Devices(); err != nil && !errors.Is(err, ErrUnavailable) {
		t.Error(err)
	}
}

// No test has an mlx5. This finds the real library's functions, and calls a stand-in that has the real header's types.
func TestScatterToCQEIsTurnedOffAsTheHeaderSays(t *testing.T) {
	cc, program := testenv.Tool(t, "cc"), filepath.Join(t.TempDir(), "scatter")
	if !haveMlx5() || exec.Command(cc, "-E", "-include", "infiniband/mlx5dv.h", "-xc", "/dev/null").Run() != nil {
		testenv.Missing(t, testenv.Tools, "no libmlx5 or <infiniband/mlx5dv.h>: install libibverbs-dev")
	}
	if mlx5Supported.Addr() == 0 || mlx5CreateQP.Addr() == 0 {
		t.Error("libmlx5's functions were not found")
	}
	for _, command := range [][]string{{cc, "-I.", "-o", program, "testdata/scatter.c", "shim_linux.c"}, {program}} {
		if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command[0], err, out)
		}
	}
}
