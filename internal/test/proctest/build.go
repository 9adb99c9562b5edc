// Package proctest runs the commands as real processes, on this host or on Soft-RoCE guests. Only tests import it.
package proctest

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// MockGPU names a build of penstock whose GPU is the mock from package cudatest.
const MockGPU = "mockgpu"

var built struct {
	sync.Mutex
	dir string
}

// Main is the TestMain of a package that uses this one.
func Main(m *testing.M) {
	built.dir = testenv.Must(os.MkdirTemp("", "penstock-bin"))
	defer os.RemoveAll(built.dir)
	m.Run() // the test binary exits with its result when TestMain returns
}

// Bin returns the path of producer, consumer, penstock or [MockGPU], which it builds the first
// time. On a machine without Go, set $PENSTOCK_BIN to a folder that holds them.
func Bin(t testing.TB, name string) string {
	t.Helper()
	if dir := os.Getenv("PENSTOCK_BIN"); dir != "" {
		return filepath.Join(dir, name)
	}
	built.Lock()
	defer built.Unlock()
	if built.dir == "" {
		t.Fatal("the package's TestMain must call proctest.Main")
	}
	path := filepath.Join(built.dir, name)
	if _, err := os.Stat(path); err == nil {
		return path
	}
	source := "./cmd/" + name
	if name == MockGPU {
		source = "./internal/test/proctest/testdata/mockgpu"
	}
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", path, source)
	build.Dir = testenv.ModuleRoot(t)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", name, err, out)
	}
	return path
}
