package nvrtc

import (
	"errors"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestCompile(t *testing.T) {
	const source = `extern "C" __global__ void fill(int *out) { *out = VALUE; }`
	ptx, err := Compile(source, "fill.cu", Target{Compute: 88}, "-DVALUE=4242")
	if errors.Is(err, ErrUnavailable) {
		testenv.Missing(t, testenv.Tools, err)
	}
	if err != nil || !strings.Contains(ptx, ".entry fill(") || !strings.Contains(ptx, "4242") || !strings.Contains(ptx, ".target sm_8") {
		t.Errorf("got %v and\n%s", err, ptx)
	}
	for want, target := range map[string]Target{
		`fill.cu(1): error: identifier "VALUE" is undefined`: {Compute: 90},
		"compute capability 2.0":                             {Compute: 20},
		"newer than the driver, which serves CUDA 10.2":      {Compute: 90, Driver: 10020},
	} {
		if _, err := Compile(source, "fill.cu", target); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestANULIsRefused(t *testing.T) {
	if _, err := Compile("a\x00b", "a.cu", Target{}); err == nil || !strings.Contains(err.Error(), "NUL") {
		t.Errorf("got %v", err)
	}
}
