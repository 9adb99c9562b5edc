//go:build cgo

package verbs

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestSysfs(t *testing.T) {
	root := t.TempDir()
	const function = "pci0000:3a/0000:3a:00.0/0000:3b:00.1"
	for name, text := range map[string]string{
		function + "/numa_node":             "1",
		function + "/mlx5_core.sf.2/uevent": "",
		"nic/ports/1/gids/0":                "fe80:0000:0000:0000:0000:0000:0000:0001",
		"nic/ports/1/gid_attrs/types/0":     "IB/RoCE v1",
		"nic/ports/1/gids/1":                "0000:0000:0000:0000:0000:0000:0000:0000",
		"nic/ports/1/gids/2":                "0000:0000:0000:0000:0000:ffff:c633:6401", // another namespace's: no type
		"nic/ports/1/gids/4":                "0000:0000:0000:0000:0000:ffff:c000:0201",
		"nic/ports/1/gid_attrs/types/4":     "RoCE v2",
		"nic/ports/1/gid_attrs/ndevs/4":     "eth3",
	} {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("../"+function+"/mlx5_core.sf.2", root+"/nic/device"); err != nil {
		t.Fatal(err)
	}
	nic := sysfsDevice(root + "/nic")
	if pci, node, emulated := nic.location(); pci != "0000:3b:00.1" || node != 1 || emulated {
		t.Errorf("location = %q, %d, %v", pci, node, emulated)
	}
	want := []GID{
		{Index: 0, Raw: netip.MustParseAddr("fe80::1").As16(), Type: GIDRoCEv1},
		{Index: 4, Raw: netip.MustParseAddr("192.0.2.1").As16(), Type: GIDRoCEv2, Netdev: "eth3"},
	}
	if got := nic.gids(1, 8, true); !slices.Equal(got, want) {
		t.Errorf("gids = %v, want %v", got, want)
	}
}

// The fallback for old libraries must agree with the library's own call.
func TestSysfsAgreesWithTheLibrary(t *testing.T) {
	driver, err := system()
	var names []string
	if err == nil {
		names, err = driver.Devices()
	}
	if len(names) == 0 {
		testenv.Missing(t, testenv.Verbs, err)
	}
	opened, err := driver.Open(names[0])
	if err != nil {
		testenv.Missing(t, testenv.Verbs, err)
	}
	defer opened.Close()
	port, err := opened.Port(1)
	if err != nil {
		t.Fatal(err)
	}
	want := slices.DeleteFunc(opened.(*device).gidTable(1, 256, port.Ethernet), func(g GID) bool { return port.Ethernet && g.Netdev == "" })
	if got := opened.(*device).sysfs.gids(1, 256, port.Ethernet); !slices.Equal(got, want) {
		t.Errorf("sysfs has %v; the library %v", got, want)
	}
}
