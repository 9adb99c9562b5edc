//go:build cgo

package cuda

import (
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

func checkContextIsRestored(t *testing.T, driver Driver) {
	runtime.LockOSThread() // for good, so that no other test gets this thread's context
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	n, err := driver.Count()
	must(err)
	first, err := driver.Open(0)
	must(err)
	last, err := driver.Open(n - 1)
	must(err)
	var none context
	for _, before := range []uintptr{0, first.Handle(), 0} {
		must(none.call(cuCtxSetCurrent, before))
		event, err := last.NewEvent()
		must(err)
		must(last.DestroyEvent(event))
		after, err := result[uintptr](&none, cuCtxGetCurrent)
		must(err)
		if after != before {
			t.Errorf("the thread had the context %#x, and now has %#x", before, after)
		}
	}
}

func TestACallRestoresItsThreadsContext(t *testing.T) {
	t.Run("GPU", func(t *testing.T) {
		driver, err := Load()
		if err != nil {
			testenv.Missing(t, testenv.GPU, err)
		}
		checkContextIsRestored(t, driver)
	})
	// A process loads one driver, so the mock runs in another.
	t.Run("mock", func(t *testing.T) {
		const variable = "PENSTOCK_TEST_MOCK_LIBCUDA"
		if os.Getenv(variable) != "" {
			driver, err := Load()
			if err != nil {
				t.Fatal(err)
			}
			checkContextIsRestored(t, driver)
			return
		}
		dir := t.TempDir()
		self, err := os.Executable()
		if err != nil {
			t.Fatal(err)
		}
		child := exec.Command(self, "-test.run=^"+t.Name())
		child.Env = append(os.Environ(), variable+"=1", "LD_LIBRARY_PATH="+dir)
		for _, c := range []*exec.Cmd{exec.Command(testenv.Tool(t, "cc"), "-shared", "-fPIC", "-o", dir+"/libcuda.so.1", "testdata/libcuda.c"), child} {
			if out, err := c.CombinedOutput(); err != nil {
				t.Fatalf("%v\n%s", err, out)
			}
		}
	})
}
