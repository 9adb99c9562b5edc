package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

// A diagnosis is the JSON that doctor promises.
type diagnosis struct {
	BestPath stages.Path `json:"best_path"`
	Checks   []struct{ ID, Status, Detail, Fix string }
	Streams  []struct {
		Link, Mode, Direction, Error string
		Path                         stages.Path
		Verified                     uint64  `json:"verified_bytes"`
		Rate                         float64 `json:"bytes_per_second"`
		P50                          float64 `json:"p50_us"`
	}
}

// measured lists the streams that have every figure, as "LINK MODE", once for each direction.
func (d diagnosis) measured() (names []string) {
	for _, s := range d.Streams {
		if s.Error == "" && s.Verified > 0 && s.Rate > 0 && s.P50 > 0 {
			names = append(names, s.Link+" "+s.Mode)
		}
	}
	return names
}

// has checks a check's status, and words of its detail or fix.
func (d diagnosis) has(t *testing.T, id, status string, words ...string) {
	t.Helper()
	for _, c := range d.Checks {
		if c.ID != id {
			continue
		}
		for _, word := range append(words, "") {
			if c.Status != status || !strings.Contains(c.Detail+" "+c.Fix, word) {
				t.Errorf("want %s with %q, not %+v", status, word, c)
			}
		}
		return
	}
	t.Errorf("there is no check %s in %+v", id, d)
}

func runDoctor(t *testing.T, p *proctest.Process) (d diagnosis) {
	t.Helper()
	if err := json.Unmarshal([]byte(p.Start().Exits(0).Stdout()), &d); err != nil {
		t.Fatal(err)
	}
	return d
}

// mockLibrary builds a library from C, and returns the variable that makes a program load it.
func mockLibrary(t *testing.T, name, source string) string {
	dir := t.TempDir()
	cc := exec.Command(testenv.Tool(t, "cc"), "-w", "-shared", "-fPIC", "-x", "c", "-o", filepath.Join(dir, name), "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return "LD_LIBRARY_PATH=" + dir
}

func TestDoctorSavesWhatItSaw(t *testing.T) {
	url, facts := strings.Replace(proctest.NATS(t), "://", "://me:SECRET@", 1), filepath.Join(t.TempDir(), "facts.json")
	live := proctest.Command(t, "penstock", "doctor", "--nats", url, "--device", "none", "--save", facts).Env("NATS_TOKEN=SECRET").Start().Exits(0).Stdout()
	saved := proctest.Command(t, "penstock", "doctor", "--from", facts, "--require", "zero-copy").Start().Exits(3, "zero-copy is required").Stdout()
	if !strings.HasPrefix(live, "Best path to another host: tcp") || saved != live {
		t.Errorf("live:\n%s\nsaved:\n%s", live, saved)
	}
	if text, _ := os.ReadFile(facts); strings.Contains(string(text)+live, "SECRET") {
		t.Errorf("a secret was kept:\n%s", text)
	}
	runDoctor(t, proctest.Command(t, "penstock", "doctor", "--from", facts, "--json")).has(t, "nats", "ok", "round trip")
	proctest.Command(t, "penstock", "doctor", "--from", "../../cli/doctor/testdata/e-a5000-peermem.json", "--require", "zero-copy").Start().Exits(0)
}

func TestDoctorReportHasNoSecret(t *testing.T) {
	t.Parallel()
	url, dir := proctest.NATS(t), t.TempDir()
	with := func(user string) string { return strings.Replace(url, "://", "://"+user+"@", 1) }
	key := testenv.Must(nkeys.CreateUser())
	seed, creds, report := string(testenv.Must(key.Seed())), filepath.Join(dir, "user.creds"), filepath.Join(dir, "report.txt")
	token := testenv.Must(jwt.NewUserClaims(testenv.Must(key.PublicKey())).Encode(testenv.Must(nkeys.CreateAccount())))
	testenv.NoError(t, os.WriteFile(creds, testenv.Must(jwt.FormatUserConfig(token, []byte(seed))), 0o600))
	check := func(p *proctest.Process, words ...string) {
		t.Helper()
		text := string(readAll(t, report)) + p.Stdout() + p.Log()
		for _, secret := range []string{"SECRET", seed, token} {
			if strings.Contains(text, secret) {
				t.Errorf("%q was kept:\n%s", secret, text)
			}
		}
		for _, word := range words {
			if !strings.Contains(text, word) {
				t.Errorf("%q is missing:\n%s", word, text)
			}
		}
	}
	// The first line that a crashing library prints is a finding.
	talkative := mockLibrary(t, "libibverbs.so.1", `#include <stdio.h>
		#include <stdlib.h>
		#include <string.h>
		__attribute__((constructor)) static void load(int argc, char **argv, char **env) {
			fputs("last words ", stderr);
			for (; *env; env++) if (strstr(*env, "SECRET")) fputs(*env, stderr);
			for (; *argv; argv++) if (strstr(*argv, "SECRET")) fputs(*argv, stderr);
			_Exit(9);
		}`)
	doctor := func(args ...string) *proctest.Process {
		return proctest.Command(t, "penstock", append([]string{"doctor", "--memory", "host"}, args...)...).
			Env(talkative, "NATS_TOKEN=SECRET1", "NATS_PASSWORD=SECRET2", "OTEL_EXPORTER_OTLP_HEADERS=authorization=SECRET3")
	}
	server := doctor("--serve", "a", "--once", "--duration", "20ms", "--token", "SECRET4").Env("NATS_URL=" + with("me:SECRET5%2F")).Start()
	peer := doctor("--peer", "a", "--duration", "20ms", "--timeout", "2m", "--report", report,
		"--nats", with("SECRET6")+","+with("you:SECRET7"), "--user", "me", "--password", "SECRET8", "--creds", creds).Start().Exits(0)
	check(peer, "This host: ", "The other host: ", "last words", "every byte verified")
	check(server.Exits(0))
	saved := runDoctor(t, proctest.Command(t, "penstock", "doctor", "--from", report, "--json"))
	if got := saved.measured(); !slices.Equal(got, []string{"tcp auto", "tcp auto"}) {
		t.Errorf("the report has figures for %q", got)
	}

	// A failure to connect is a finding too.
	check(doctor("--report", report, "--nats", strings.Replace(with("me:SECRET"), "nats:", "tls:", 1)+"?token=SECRET").Start().Exits(0), "cannot connect to NATS")
	check(doctor("--report", report, "--nats", "nats://me:SECRET").Start().Exits(0), "cannot be parsed")
	check(doctor("--report", report, "--nats", url, "--tlscert", "a.pem", "--tlskey", "-----BEGIN PRIVATE KEY-----\nSECRET").Start().Exits(2, "name of a file"))
	check(doctor("--report", report, "--nats", url, "--creds", token).Start().Exits(2, "name of a file"))
}

func TestDoctorSurvivesBrokenLibraries(t *testing.T) {
	const (
		crash = `__attribute__((constructor)) static void load(void) { *(volatile int *)0 = 1; }`
		nvml  = `const char *nvmlErrorString(int e) { return "Driver/library version mismatch"; } `
		old   = nvml + `int nvmlInit_v2() { return 0; } int nvmlSystemGetDriverVersion(char *v) { v[0] = '1'; v[1] = 0; return 0; }
			int nvmlDeviceGetHandleByUUID(char *uuid, void **h) { *h = 0; return 0; } `
		bar1 = `int nvmlDeviceGetBAR1MemoryInfo(void *h, unsigned long long *m) { m[0] = 256 << 20, m[1] = 200 << 20, m[2] = 56 << 20; return 0; }`
	)
	url := proctest.NATS(t)
	for name, c := range map[string]struct{ program, library, source, id, status, words string }{
		"CUDA crashes":       {"penstock", "libcuda.so.1", crash, "gpu", "fail", "crashed"},
		"verbs crashes":      {"penstock", "libibverbs.so.1", crash, "card.library", "fail", "crashed"},
		"verbs is empty":     {"penstock", "libibverbs.so.1", "int nothing;", "card.library", "fail", "ibv_"},
		"NVML is empty":      {proctest.MockGPU, "libnvidia-ml.so.1", "int nothing;", "gpu.nvml", "unknown", "has no nvmlInit_v2"},
		"NVML fails to init": {proctest.MockGPU, "libnvidia-ml.so.1", nvml + "int nvmlInit_v2() { return 18; }", "gpu.nvml", "unknown", "version mismatch"},
		"NVML lacks calls":   {proctest.MockGPU, "libnvidia-ml.so.1", old + bar1, "gpu0.bar1", "warn", "256 MiB, with 200 MiB free"},
	} {
		t.Run(name, func(t *testing.T) {
			runDoctor(t, proctest.Command(t, c.program, "doctor", "--nats", url, "--json").Env(mockLibrary(t, c.library, c.source))).has(t, c.id, c.status, c.words)
		})
	}
}

func TestDoctorMistakes(t *testing.T) {
	url := proctest.NATS(t)
	for args, words := range map[string]string{
		"--serve a --peer a":     "on one host",
		"--peer a/b":             "bad test name",
		"--serve a --report r":   "with --peer",
		"--pkey 0x8000":          "other than 0x8000",
		"--once":                 "goes with --serve",
		"--from x --memory host": "does not go with --from",
		"--memory gpu:x":         "choose auto",
		"--require speed":        "only choice is zero-copy",
		"--gid-index -1":         "from 0",
		"--save /nowhere/f.json": "no folder",
	} {
		proctest.Command(t, "penstock", append([]string{"doctor", "--nats", url}, strings.Fields(args)...)...).Start().Exits(2, words)
	}
	proctest.Command(t, "penstock", "doctor", "--from", "doctor_test.go").Start().Exits(1, "did not write it")
	proctest.Command(t, "penstock", "doctor", "--nats", url, "--peer", "a", "--timeout", "1ms").Start().Exits(1, `nobody serves "a"`)
}

func TestDoctorNoticesThatItsPeerWasKilled(t *testing.T) {
	url := proctest.NATS(t)
	server := proctest.Command(t, "penstock", "doctor", "--nats", url, "--memory", "host", "--serve", "a").Start()
	peer := proctest.Command(t, "penstock", "doctor", "--nats", url, "--memory", "host", "--peer", "a", "--timeout", "2m", "--duration", "30s").Start()
	server.AwaitLog("step=send").Kill()
	peer.Exits(1, "went away")
}

func TestDoctorOnGPU(t *testing.T) {
	info, url := cudatest.Real(t).Info(), proctest.NATS(t)
	server := proctest.Command(t, "penstock", "doctor", "--nats", url, "--memory", "gpu:0", "--serve", "a", "--once", "--duration", "200ms").Start()
	d := runDoctor(t, proctest.Command(t, "penstock", "doctor", "--nats", url, "--memory", "gpu:0", "--peer", "a", "--json", "--duration", "200ms"))
	server.Exits(0)
	d.has(t, "gpu.driver", "ok", "kernel module")
	if info.GPUDirect {
		d.has(t, "gpu0.gpudirect", "ok", info.Name)
	}
	if d.BestPath.Producer == "host" || d.BestPath.Consumer == "host" {
		t.Errorf("the path %v leaves the GPU out", d.BestPath)
	}
	d.has(t, "peer."+d.BestPath.Link+".echo", "ok") // it runs only after both ways have verified
}

func TestLabDoctorOnSoftRoCE(t *testing.T) {
	share := proctest.Lab(t, `
penstock doctor --serve lab --duration 500ms >serve.txt 2>&1 & pid=$!
meet tested
kill $pid; wait $pid`, `
penstock doctor --peer lab --duration 500ms --timeout 2m --json --require zero-copy --report report.txt >peer.json
penstock doctor --peer lab --duration 200ms --gid-index 7 --json >gid.json
meet tested
(ulimit -l 64; setpriv --bounding-set -ipc_lock penstock doctor --json >memlock.json)
mockgpu doctor --json >gpu.json
chmod 0 /dev/infiniband/uverbs0
setpriv --bounding-set -dac_override penstock doctor --json >denied.json
ip link set eth0 down
penstock doctor --json >down.json`)
	read := func(name, path string) diagnosis {
		d := proctest.ReadJSON[diagnosis](t, filepath.Join(share, name+".json"))
		if t.Logf("%s: %+v", name, d); d.BestPath.String() != path {
			t.Errorf("%s: the path is %v, want %s", name, d.BestPath, path)
		}
		return d
	}
	const tcp = "tcp, host to host, not zero-copy, encrypted"
	d := read("peer", "rdma, host to host, zero-copy")
	d.has(t, "rxe0:1.state", "warn", "Soft-RoCE")
	d.has(t, "rxe0:1.gid", "ok", "GID 1, 192.0.2.2")
	d.has(t, "try.rxe0:1.host", "ok")
	d.has(t, "peer.rdma.send", "ok", "to host1", "every byte verified")
	d.has(t, "peer.rdma.receive", "ok", "from host1")
	d.has(t, "peer.rdma.echo", "ok")
	if got := d.measured(); !slices.Equal(got, []string{"rdma auto", "rdma auto", "tcp auto", "tcp auto"}) {
		t.Errorf("there are figures for %q, of %+v", got, d.Streams)
	}
	report, _, _ := strings.Cut(string(readAll(t, filepath.Join(share, "report.txt"))), "\n{")
	if t.Log(report); !strings.Contains(report, "The other host: host1") || !strings.Contains(report, "GID 1, 192.0.2.1") || strings.Contains(report, "lab@") {
		t.Error("the report lacks the other host, or has the NATS token")
	}
	d = read("gid", tcp)
	d.has(t, "rxe0:1.gid", "fail", "no GID with index 7", "--gid-index 1")
	d.has(t, "peer.rdma.send", "fail", "no GID with index 7")
	d.has(t, "peer.tcp.receive", "ok")
	d = read("memlock", tcp)
	d.has(t, "process.memlock", "fail", "64 KiB", "ulimit -l")
	d.has(t, "try.rxe0:1.host", "fail", "locked-memory limit")
	d = read("gpu", "rdma, staged to staged, not zero-copy")
	d.has(t, "try.gpu0.rxe0:1.peermem", "fail", "emulated")
	d.has(t, "try.gpu0.rxe0:1.staged", "ok")
	read("denied", tcp).has(t, "card.devices", "fail", "may not open", "chmod", "--device")
	read("down", tcp).has(t, "rxe0:1.state", "fail", "ip link set eth0 up")
}
