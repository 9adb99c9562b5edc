//go:build amd64 || arm64

package audit

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// auditDuring audits a process for just as long as some work takes.
func auditDuring(t *testing.T, pid int, work func()) *Report {
	p, err := newProbes()
	if err != nil {
		testenv.Missing(t, testenv.Root, err)
	}
	p.close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r, err := run(ctx, pid, time.Hour, func() { work(); cancel() })
	testenv.NoError(t, err)
	return r
}

// startMover returns a process of testdata/mover.c, and a function that has it do one round.
func startMover(t *testing.T, program string, namespaces uintptr) (pid int, round func()) {
	cmd := exec.Command(program)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces}
	in, err := cmd.StdinPipe()
	testenv.NoError(t, err)
	out, err := cmd.StdoutPipe()
	testenv.NoError(t, err)
	if err := cmd.Start(); err != nil {
		testenv.Missing(t, testenv.Root, err)
	}
	t.Cleanup(func() { in.Close(); testenv.NoError(t, cmd.Wait()) })
	round = func() {
		_, err := in.Write([]byte{0})
		testenv.NoError(t, err)
		_, err = io.ReadFull(out, []byte{0})
		testenv.NoError(t, err)
	}
	round() // by now its library is loaded
	return cmd.Process.Pid, round
}

func TestEveryByteIsCountedOnceAndOnlyTheTargets(t *testing.T) {
	dir, cc := t.TempDir(), testenv.Tool(t, "cc")
	library, program := filepath.Join(dir, "libcuda.so.1"), filepath.Join(dir, "mover")
	for _, args := range [][]string{{"-shared", "-fPIC", "-s", "-o", library, "testdata/libcuda.c"}, {"-pthread", "-o", program, "testdata/mover.c", library}} {
		if out, err := exec.Command(cc, args...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	for name, namespaces := range map[string]uintptr{"plain": 0, "as on an older kernel": 0, "in a container": syscall.CLONE_NEWPID} {
		t.Run(name, func(t *testing.T) {
			if usual := multiUprobes; name == "as on an older kernel" {
				multiUprobes = func() bool { return false }
				defer func() { multiUprobes = usual }()
			}
			pid, round := startMover(t, program, namespaces)
			_, bystander := startMover(t, program, namespaces) // in a namespace, it has the same number
			const n = 10
			r := auditDuring(t, pid, func() {
				for range n {
					round()
					bystander()
				}
			})
			// The answer that ends a round can be read before its write has returned.
			if r.Sockets != (Traffic{n * 723, n * 1123}) || r.Files.In != n*121 || r.Files.Out < n*4001-1 || r.Files.Out > n*4001+1 {
				t.Errorf("sockets %+v, files %+v", r.Sockets, r.Files)
			}
			if want := (CUDA{HostToDevice: n * 521, DeviceToHost: n * 6300, HostToHost: n * 7, DeviceToDevice: n * 4000, Unsized: n}); r.CUDA == nil || *r.CUDA != want {
				t.Errorf("CUDA %+v, want %+v", r.CUDA, want)
			}
			if d := r.Delay; d == nil || d.Count == 0 || d.Mean <= 0 || d.P50 > d.P99 || d.Max > r.Seconds*1e6+60e6 {
				t.Errorf("delay %+v", d)
			}
			if r.Verdict != Unknown || !strings.Contains(r.Why, "no Penstock streams") {
				t.Error(r)
			}
		})
	}
}

func TestPayloadIsReadFromTheProcess(t *testing.T) {
	flow := bytecount.Flow{Link: "rdma", Sent: true, ZeroCopy: true}
	flow.Add(5) // before the audit
	r := auditDuring(t, os.Getpid(), func() { flow.Add(1 << 40) })
	if len(r.Streams) != 1 || r.Streams[0] != (bytecount.Count{Flow: flow, Bytes: 1 << 40}) || r.Verdict != ZeroCopy {
		t.Error(r)
	}
}
