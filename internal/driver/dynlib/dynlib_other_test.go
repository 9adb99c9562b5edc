//go:build !linux || !cgo

package dynlib_test

import (
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/driver/dynlib"
)

func TestLoadSaysHowToBuild(t *testing.T) {
	err := new(dynlib.Library).Load(dynlib.Search{Name: "libc", Files: []string{"libc.so.6"}})
	if err == nil || !strings.Contains(err.Error(), "cannot load libc: build on Linux with cgo") {
		t.Errorf("got %v", err)
	}
}
