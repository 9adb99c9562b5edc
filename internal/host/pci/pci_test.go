package pci

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/internal/host/sysfs"
)

func TestACSIsReadFromTheListOfCapabilities(t *testing.T) {
	// Each capability is its place, its id, the next one's place, and the word at +6.
	space := func(capabilities ...[4]uint32) []byte {
		config := make([]byte, 4096)
		for _, c := range capabilities {
			binary.LittleEndian.PutUint32(config[c[0]:], c[1]|1<<16|c[2]<<20)
			binary.LittleEndian.PutUint16(config[c[0]+6:], uint16(c[3]))
		}
		return config
	}
	aer := [4]uint32{0x100, 0x01, 0xf24, 0xffff}
	for name, c := range map[string]struct {
		config           []byte
		redirects, known bool
	}{
		"on":                     {space(aer, [4]uint32{0xf24, 0x0d, 0, 0x1d}), true, true},
		"only source validation": {space(aer, [4]uint32{0xf24, 0x0d, 0, 0x01}), false, true},
		"no ACS":                 {space(aer), false, true},
		"a list that loops":      {space([4]uint32{0x100, 0x01, 0x100, 0xffff}), false, true},
		"read without root":      {make([]byte, 64), false, false},
	} {
		root := t.TempDir()
		dir := filepath.Join(root, devices, "0000:02:00.0")
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(dir, "config"), c.config, 0o644); err != nil {
			t.Fatal(err)
		}
		if redirects, known := (Device{sysfs.Open(root), "0000:02:00.0"}).Redirects(); redirects != c.redirects || known != c.known {
			t.Errorf("%s: redirects %v, known %v", name, redirects, known)
		}
	}
}

func TestLinksAsKernelsWriteThem(t *testing.T) {
	for _, c := range []struct {
		speed, width string
		want         Link
	}{
		{"16.0 GT/s PCIe", "16", Link{4, 16}}, {"8 GT/s", "8", Link{3, 8}}, {"2.5 GT/s", "1", Link{1, 1}},
		{"Unknown", "16", Link{}}, {"2.5 GT/s PCIe", "255", Link{}},
	} {
		tree := sysfs.Replay(sysfs.Record{devices + "/x/current_link_speed": c.speed, devices + "/x/current_link_width": c.width})
		if got, _, _ := (Device{tree, "x"}).Links(); got != c.want {
			t.Errorf("%q ×%s is %v", c.speed, c.width, got)
		}
	}
}
