package testenv

import (
	"os"
	"os/exec"
	"testing"
)

// A Guest is a Soft-RoCE guest of lab/test, whose network and devices a test may change.
type Guest struct{ t testing.TB }

// InGuest skips the test unless it runs in such a guest.
func InGuest(t testing.TB) Guest {
	t.Helper()
	if os.Getenv("PENSTOCK_GUEST") == "" {
		t.Skip("this test changes network devices, so it runs only in lab/test")
	}
	return Guest{t}
}

// Run runs shell commands, and returns their output. The first that fails ends the test.
func (g Guest) Run(script string) string {
	g.t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		g.t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// AddNIC adds a Soft-RoCE NIC until the test ends. Its interface has the same name and the given address, such as
// "198.18.0.1/24". Its cable leads to the interface "far", in a network namespace that has the same name too.
func (g Guest) AddNIC(name, address string) {
	g.t.Helper()
	set := "n=" + name + "; "
	g.Run(set + `ip netns add $n; ip link add $n type veth peer name far netns $n; ip -n $n link set far addrgenmode none
		ip -n $n link set far up; ip addr add ` + address + ` dev $n; ip link set $n up; rdma link add $n type rxe netdev $n`)
	g.t.Cleanup(func() { g.Run(set + "rdma link delete $n; ip link delete $n; ip netns delete $n") })
}
