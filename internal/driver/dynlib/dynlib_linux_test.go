//go:build cgo

package dynlib_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

const sample = "libpenstock-sample.so.1"

// build compiles the sample library into a folder. Its function sample_release returns release.
func build(t *testing.T, dir string, release int, args ...string) string {
	path := filepath.Join(dir, sample)
	testenv.SharedLibrary(t, path, append([]string{"testdata/libsample.c", "-Wl,--version-script=testdata/sample.map", fmt.Sprint("-DRELEASE=", release)}, args...)...)
	return path
}

func search() dynlib.Search {
	return dynlib.Search{Name: "Sample", Files: []string{"libpenstock-sample.so.2", sample}, Install: "the sample", Variable: "PENSTOCK_SAMPLE"}
}

// load returns the release of the library that the search finds.
func load(s dynlib.Search) (int, error) {
	var lib dynlib.Library
	release := lib.Required("sample_release")
	if err := lib.Load(s); err != nil {
		return 0, err
	}
	return release.Call(), nil
}

func wantError(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
}

func TestCalls(t *testing.T) {
	t.Setenv("PENSTOCK_SAMPLE", build(t, t.TempDir(), 1))
	var lib dynlib.Library
	negate, store, text, digits := lib.Required("sample_negate"), lib.Required("sample_store"), lib.Required("sample_text"), lib.Required("sample_digits")
	oldABI, newABI, absent := lib.Required("sample_abi@SAMPLE_1"), lib.Required("sample_abi"), lib.Optional("sample_absent")
	testenv.NoError(t, lib.Load(search()))

	if got := negate.Call(7); got != -7 {
		t.Errorf("a negative result: got %d", got)
	}
	var stored int32
	store.Call(uintptr(unsafe.Pointer(&stored)), 42)
	if stored != 42 {
		t.Errorf("a result through a pointer: got %d", stored)
	}
	var number int64
	digits.Call(uintptr(unsafe.Pointer(&number)), 1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2)
	if number != 12345678912 {
		t.Errorf("12 arguments: got %d", number)
	}
	if one, null := text.CallString(1), text.CallString(0); one != "one" || null != "" {
		t.Errorf("strings: got %q and %q", one, null)
	}
	if oldABI.Call() != 1 || newABI.Call() != 2 || oldABI.Name() != "sample_abi" {
		t.Errorf("the versions of %s return %d and %d", oldABI.Name(), oldABI.Call(), newABI.Call())
	}
	if n := testing.AllocsPerRun(100, func() { negate.CallNoAlloc(7) }); n != 0 && !testenv.Race {
		t.Errorf("CallNoAlloc makes %v allocations", n)
	}
	defer func() {
		if recover() == nil || absent.Addr() != 0 {
			t.Error("a call of an absent function did not panic")
		}
	}()
	absent.Call()
}

// Each place is added in front of those before it, so each must win in turn.
func TestSearchOrder(t *testing.T) {
	const pip = "lib/python3.12/site-packages/nvidia/cu13/lib"
	for i, place := range []struct{ variable, dir string }{
		{"HOME", ".local/" + pip}, {"PATH", "../" + pip}, {"VIRTUAL_ENV", pip}, {"CONDA_PREFIX", "lib"},
		{"CUDA_PATH", "lib"}, {"CUDA_HOME", "lib64"}, {"PENSTOCK_SAMPLE", ""},
	} {
		value := filepath.Join(t.TempDir(), "root")
		file := build(t, filepath.Join(value, place.dir), i)
		switch place.variable {
		case "PATH":
			testenv.NoError(t, os.Mkdir(value, 0o755))
			testenv.NoError(t, os.WriteFile(filepath.Join(value, "python3"), nil, 0o755))
			value += ":" + os.Getenv("PATH")
		case "PENSTOCK_SAMPLE":
			value = file
		}
		t.Setenv(place.variable, value)
		if got, err := load(search()); got != i || err != nil {
			t.Errorf("with %s set: got release %d, want %d (%v)", place.variable, got, i, err)
		}
	}
}

func TestTheLibraryPathComesBeforeToolkits(t *testing.T) {
	if !testenv.Rerun(t, func() []string {
		toolkit := t.TempDir()
		build(t, toolkit+"/lib", 1)
		return []string{"CUDA_HOME=" + toolkit, "LD_LIBRARY_PATH=" + filepath.Dir(build(t, t.TempDir(), 2))}
	}) {
		return
	}
	if got, err := load(search()); got != 2 || err != nil {
		t.Errorf("got release %d, want 2 (%v)", got, err)
	}
}

func TestAFailedSearchSaysWhatItTriedAndCanBeRepeated(t *testing.T) {
	toolkit := t.TempDir()
	t.Setenv("CUDA_HOME", toolkit)
	var lib dynlib.Library
	lib.Required("sample_release")
	wantError(t, lib.Load(search()), "Sample is missing: libpenstock-sample.so.2 or libpenstock-sample.so.1 cannot be loaded from "+
		"the library path, a CUDA toolkit, or the active conda or Python environment: install the sample")

	file := build(t, toolkit+"/lib", 1)
	systemOnly := search()
	systemOnly.SystemOnly = true
	wantError(t, lib.Load(systemOnly), "cannot be loaded from the library path: install the sample")
	testenv.NoError(t, lib.Load(search()))

	var newer dynlib.Library
	present := newer.Required("sample_release")
	newer.Required("sample_absent")
	wantError(t, newer.Load(search()), "Sample is missing or unusable", file+" has no sample_absent")
	if present.Addr() != 0 {
		t.Error("a function is still bound to a library that was closed")
	}

	t.Setenv("PENSTOCK_SAMPLE", "/absent/libsample.so")
	_, err := load(search())
	wantError(t, err, "PENSTOCK_SAMPLE is /absent/libsample.so, which cannot be loaded as Sample", "No such file")
}

// The kernel marks a setgid program as privileged, just as it marks one with file capabilities.
func TestAPrivilegedProgramIgnoresTheEnvironment(t *testing.T) {
	if os.Getenv("PENSTOCK_TEST_LOAD") != "" {
		_, err := load(search())
		fmt.Printf("loaded: %v, setgid: %v\n", err == nil, os.Getegid() != os.Getgid())
		return
	}
	dir := t.TempDir()
	program := dir + "/program"
	testenv.NoError(t, exec.Command("cp", testenv.Must(os.Executable()), program).Run())
	if err := os.Chown(program, -1, 54321); err != nil {
		testenv.Missing(t, testenv.Root, err)
	}
	file := build(t, dir+"/lib", 1)
	for _, setting := range []string{"PENSTOCK_SAMPLE=" + file, "CUDA_HOME=" + dir, "CONDA_PREFIX=" + dir} {
		for _, mode := range []os.FileMode{0o755, 0o755 | os.ModeSetgid} {
			testenv.NoError(t, os.Chmod(program, mode))
			child := exec.Command(program, "-test.run="+t.Name())
			child.Env = []string{"PENSTOCK_TEST_LOAD=1", setting}
			out, setgid := string(testenv.Must(child.CombinedOutput())), mode&os.ModeSetgid != 0
			if setgid && strings.Contains(out, "setgid: false") {
				t.Skip("this file system or container ignores the setgid bit")
			}
			if !strings.Contains(out, fmt.Sprintf("loaded: %v", !setgid)) {
				t.Errorf("with %s and mode %v: %s", setting, mode, out)
			}
		}
	}
}

func TestAMissingDependencyIsNamed(t *testing.T) {
	toolkit, hidden := t.TempDir(), t.TempDir()
	testenv.SharedLibrary(t, hidden+"/libpenstock-needed.so", "-xc", os.DevNull)
	build(t, toolkit+"/lib", 1, "-Wl,--no-as-needed", "-L"+hidden, "-lpenstock-needed")
	t.Setenv("CUDA_HOME", toolkit)
	_, err := load(search())
	wantError(t, err, "(libpenstock-needed.so: cannot open")
}

func TestTheSearchContinuesAfterCheckRejectsAFile(t *testing.T) {
	for i, variable := range []string{"CONDA_PREFIX", "CUDA_HOME"} {
		t.Setenv(variable, t.TempDir())
		build(t, os.Getenv(variable)+"/lib", i+1)
	}
	var lib dynlib.Library
	release, s, newest := lib.Required("sample_release"), search(), 0
	s.Check = func(string) error {
		if release.Call() > newest {
			return fmt.Errorf("release %d is too new", release.Call())
		}
		return nil
	}
	wantError(t, lib.Load(s), "(release 2 is too new; release 1 is too new)")
	newest = 1
	testenv.NoError(t, lib.Load(s))
	if got := release.Call(); got != 1 {
		t.Errorf("got release %d, want 1", got)
	}
}
