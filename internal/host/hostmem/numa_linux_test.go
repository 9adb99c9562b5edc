package hostmem

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMoveTo(t *testing.T) {
	b, err := Map(1 << 20)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = Unmap(b) }()
	if err := MoveTo(b[1:], 0); errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) {
		t.Skipf("needs NUMA policies: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	maps, err := os.ReadFile("/proc/self/numa_maps")
	if want := fmt.Sprintf("%x prefer:0", Addr(b[os.Getpagesize():])); err != nil || !strings.Contains(string(maps), want) {
		t.Errorf("no %q in numa_maps (%v)", want, err)
	}
}
