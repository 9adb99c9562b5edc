package pipeline

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestADeepRingLeavesBAR1ToOtherRings(t *testing.T) {
	const address = "0000:3b:00.0"
	root := t.TempDir()
	dir := filepath.Join(root, "sys/bus/pci/devices", address)
	testenv.NoError(t, os.MkdirAll(dir, 0o700))
	for _, c := range []struct {
		name               string
		memory, bar1, want int
		direct             bool
	}{
		{"H100", 80 << 30, 128 << 30, 384 << 20, true},
		{"a large GPU without Resizable BAR", 96 << 30, 256 << 20, 16 << 20, true},
		{"a small one", 24 << 30, 256 << 20, 16 << 20, true},
		{"no NIC can reach it", 24 << 30, 256 << 20, 128 << 20, false},
		{"unknown", 24 << 30, 0, 128 << 20, true},
	} {
		regions := fmt.Sprintf("0xf0000000 0xf0ffffff 0x40200\n0x%x 0x%x 0x14220c\n", 1<<40, 1<<40+c.bar1-1)
		testenv.NoError(t, os.WriteFile(filepath.Join(dir, "resource"), []byte(regions), 0o600))
		info := gpu.Info{PCIAddress: address, Bytes: c.memory, GPUDirect: c.direct}
		if got := deepRingBytes(info, c.memory, sysfs.Open(root)); got != c.want {
			t.Errorf("%s: %d MiB, want %d", c.name, got>>20, c.want>>20)
		}
	}
}
