package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/audit"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

const auditFrame = 1 << 20

// auditOf repeats an audit, for longer each time, until the frames in flight at its start and end are a small part of all.
func auditOf(t *testing.T, pid int) (r audit.Report) {
	t.Helper()
	duration := 500 * time.Millisecond
	proctest.Eventually(t, "an audit of 100 frames", func() bool {
		p := proctest.Command(t, "penstock", "audit", strconv.Itoa(pid), "--json", "--duration", duration.String()).Start()
		duration *= 2
		if p.Wait() != 0 && regexp.MustCompile("not permitted|needs Linux").MatchString(p.Log()) {
			testenv.Missing(t, testenv.Root, p.Log())
		}
		r = audit.Report{}
		testenv.NoError(t, json.Unmarshal([]byte(p.Exits(0).Stdout()), &r))
		return r.Payload >= 100*auditFrame && !strings.Contains(p.Stdout(), "loaded during the audit")
	})
	t.Log(&r)
	return r
}

// auditedProducer has so few slots that at most a tenth of an audit's frames are under way.
func auditedProducer(t *testing.T, url, memory, link string) int {
	return proctest.Producer(t, url, "s", "pattern", "--frame-bytes", strconv.Itoa(auditFrame), "--fps", "1000", "--slots", "4", "--memory", memory, "--link", link).Start().Cmd.Process.Pid
}

func auditedPair(t *testing.T, memory, link string) (producer, consumer audit.Report) {
	url := proctest.NATS(t)
	pid := auditedProducer(t, url, memory, link)
	c := proctest.Consumer(t, url, "s", "--slots", "4", "--memory", memory).Start()
	return auditOf(t, pid), auditOf(t, c.Cmd.Process.Pid)
}

func aboutOnce(bytes, payload uint64) bool { return bytes > payload*9/10 && bytes < payload*11/10 }

func TestAuditSeesOneSocketCopyOnTCP(t *testing.T) {
	p, c := auditedPair(t, "host", "tcp")
	if p.Verdict != audit.Copies || c.Verdict != audit.Copies || !aboutOnce(p.Sockets.Out, p.Payload) || !aboutOnce(c.Sockets.In, c.Payload) {
		t.Error("each end should copy each byte once")
	}
}

func TestAuditReportsACopyThatItCannotSee(t *testing.T) {
	if p, _ := auditedPair(t, "host", "local"); p.Copies.Total >= 0.01 || p.Verdict != audit.Copies {
		t.Error("the CPU's copy should not be counted, but should decide the verdict")
	}
}

func TestAuditOnGPU(t *testing.T) {
	device := cudatest.Real(t)
	t.Run("tcp stages", func(t *testing.T) {
		p, c := auditedPair(t, "gpu", "tcp")
		if p.CUDA == nil || c.CUDA == nil || !aboutOnce(p.CUDA.DeviceToHost, p.Payload) || !aboutOnce(c.CUDA.HostToDevice, c.Payload) {
			t.Error("each end should stage each byte once")
		}
	})
	t.Run("local does not", func(t *testing.T) {
		p, c := auditedPair(t, "gpu", "local")
		if p.Verdict != audit.ZeroCopy || c.Verdict != audit.ZeroCopy || p.CUDA == nil || p.CUDA.DeviceToDevice > p.Payload*11/10 {
			t.Error("the only copy should be from GPU to GPU") // which the audit sees unless a kernel makes it
		}
	})
	t.Run("a planted copy", func(t *testing.T) {
		url := proctest.NATS(t)
		auditedProducer(t, url, "gpu", "local")
		nc := proctest.Connect(t, url)
		// This process is the consumer, and copies a quarter of each frame to the host and half within the GPU.
		half := testenv.Must(device.Memory().Alloc(auditFrame / 2))
		defer func() { testenv.NoError(t, half.Free()) }()
		host, p := gpu.WrapBytes(make([]byte, auditFrame/4)).Span(), pipeline.New("peek")
		p.From(proctest.Subscribe(t, nc, "s", stages.OnGPU(device.Info().Index), stages.Slots(4))).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			return errors.Join(gpu.Copy(host, f.Data().Slice(0, host.Len())), gpu.Copy(half.Span(), f.Data().Slice(0, auditFrame/2)))
		}))
		var running sync.WaitGroup
		defer running.Wait()
		defer p.Drain()
		running.Go(func() {
			if err := p.Run(t.Context()); err != nil {
				t.Error(err)
			}
		})
		if r := auditOf(t, os.Getpid()); r.Verdict != audit.Copies || r.CUDA == nil || !aboutOnce(4*r.CUDA.DeviceToHost, r.Payload) ||
			!aboutOnce(2*r.CUDA.DeviceToDevice, r.Payload) || !r.Streams[0].ZeroCopy {
			t.Error("the path is zero-copy, but the sink's copies should be seen")
		}
	})
}

func TestAuditRejectsBadArgumentsAndMissingPrivileges(t *testing.T) {
	self := strconv.Itoa(os.Getpid())
	proctest.Command(t, "penstock", "audit", "consumer").Start().Exits(2, "pidof")
	proctest.Command(t, "penstock", "audit", self, "--duration", "2h").Start().Exits(2, "to 1h")
	proctest.Command(t, "penstock", "audit", "2000000000").Start().Exits(1, "there is no process 2000000000")

	if os.Getuid() != 0 {
		testenv.Missing(t, testenv.Root, "it drops capabilities")
	}
	proctest.Command(t, testenv.Tool(t, "setpriv"), "--bounding-set", "-all", proctest.Bin(t, "penstock"), "audit", self).Start().
		Exits(1, "CAP_BPF, CAP_PERFMON, CAP_SYS_PTRACE", "sudo")
}

func TestLabAuditOnSoftRoCE(t *testing.T) {
	const script = ` --quiet --link rdma --memory host --slots 4 & pid=$!
meet started
until penstock audit $pid --json --duration 2s >$HOSTNAME.json && ! grep -q '"payload_bytes": 0,' $HOSTNAME.json; do :; done
penstock audit $pid --json --duration 2s --require zero-copy >$HOSTNAME.json
meet audited
kill $pid 2>/dev/null || true # a consumer ends with its producer
wait $pid || true`
	share := proctest.Lab(t, "producer s pattern --frame-bytes 1048576"+script, "consumer s"+script)
	for _, host := range []string{"host1", "host2"} {
		r := proctest.ReadJSON[audit.Report](t, filepath.Join(share, host+".json"))
		t.Log(&r)
		if r.Copies.Socket >= 0.01 || !strings.Contains(r.Why, "emulated") || !strings.Contains(r.Unseen[0], "rxe0 is Soft-RoCE") {
			t.Errorf("%s should copy nothing, and say that its NIC is emulated", host)
		}
	}
}
