package proctest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// prelude starts each host's script. The guests have a private network, so NATS uses its default port.
// It runs without TLS, as key derivation is slow on an emulated CPU.
const prelude = `set -euo pipefail
meet() { touch "/share/.$1.$HOSTNAME"; until [[ -e /share/.$1.host1 && -e /share/.$1.host2 ]]; do
  [[ ! -e /share/.failed ]] || exit 99; sleep 0.1; done; }
trap 'status=$?; ((status == 0)) || touch /share/.failed; exit $status' EXIT
cd /share
export NATS_URL=nats://lab@192.0.2.1:4222
if [[ $HOSTNAME == host1 ]]; then
  penstock serve --listen 192.0.2.1 --token lab --plaintext >/tmp/nats 2>&1 &
  nats_pid=$!
  until grep -qs nats:// /tmp/nats; do kill -0 $nats_pid; sleep 0.1; done
fi
meet start
`

// Lab runs two bash scripts on Soft-RoCE hosts, 192.0.2.1 and 192.0.2.2, and fails the test if a
// command in either fails. It returns the folder in which both ran, which the guests mount as /share.
//
// The scripts find the commands on the PATH, and $NATS_URL names a server on the first host, whose
// process is $nats_pid. `meet NAME` is a barrier: it waits until the other host has run it too.
//
// Booting is slow, so such a test has "Lab" in its name, and runs only where PENSTOCK_REQUIRE names
// "lab", as lab/test does.
func Lab(t testing.TB, host1, host2 string) (share string) {
	t.Helper()
	if !testenv.Required(testenv.Lab) {
		t.Skip("needs lab: lab/test runs it")
	}
	for _, name := range []string{"producer", "consumer", MockGPU} {
		Bin(t, name)
	}
	share = t.TempDir()
	const finish = "\nmeet end"
	vm := exec.Command(filepath.Join(testenv.ModuleRoot(t), "lab", "rdma-vm"), prelude+host1+finish, prelude+host2+finish)
	vm.Env = append(os.Environ(), "SHARE="+share, "PATH="+filepath.Dir(Bin(t, "penstock"))+":"+os.Getenv("PATH"))
	out, err := vm.CombinedOutput()
	t.Logf("%s", out)
	if err != nil {
		t.Fatalf("the lab: %v", err)
	}
	return share
}
