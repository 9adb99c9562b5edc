package doctor

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

func TestReportTriesEveryModeOnGPUWithMockNIC(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
		near, far := verbstest.NewNIC("near", "192.0.2.1"), verbstest.NewNIC("far", "192.0.2.2")
		far.NoPeerMem = true
		fabric, url := verbstest.Install(t, near, far), proctest.NATS(t)
		fabric.RetryTimeout = proctest.Patience
		device := fabric.AttachGPU(t, verbstest.GPUOptions{})
		server, served := newEnd(t, url, "far", device), make(chan error, 1)
		server.Facts = fixture(t, "e-a5000-peermem")
		go func() { served <- server.Serve(t.Context(), true, 0) }()

		facts, client := fixture(t, "c-working-pair"), newEnd(t, url, "near", device)
		client.Thorough = true
		facts.Peer = client.Test(t.Context(), proctest.Patience)
		testenv.NoError(t, <-served)

		r := Diagnose(facts)
		var got []string
		for _, s := range r.Streams {
			if s.Error != "" {
				got = append(got, fmt.Sprint(s.Link, " ", s.Mode, " failed"))
				wantWords(t, "the reason", s.Error, "on the other host|no peermem")
				continue
			}
			got = append(got, fmt.Sprint(s.Link, " ", s.Mode, " ", s.Path.Producer, " to ", s.Path.Consumer))
			if s.VerifiedBytes < 2<<20 || s.BytesPerSecond <= 0 || s.P50 <= 0 || s.P99 < s.P50 {
				t.Errorf("a figure is missing: %+v", s)
			}
		}
		want := []string{
			"rdma auto dmabuf to dmabuf", "rdma dmabuf dmabuf to dmabuf", "rdma peermem failed",
			"rdma staged staged to staged", "rdma host host to host", "tcp auto staged to staged",
		}
		if len(got) != 2*len(want) || !slices.Equal(slices.Compact(got), want) {
			t.Errorf("the streams are %q, want both directions of %q", got, want)
		}
		if !r.ZeroCopy || len(r.Plans) > 0 {
			t.Errorf("a mode that streams would not take has changed the verdict:\n%v", r)
		}

		text := testenv.Must(facts.BugReport())
		t.Logf("%s", text[:strings.Index(string(text), "\n{")])
		wantWords(t, "the report", string(text), "dmabuf on near:1 to dmabuf on far:1|The other host: |gpu:0 (NVIDIA RTX A5000) through mlx5_0:1")
		if again := testenv.Must(testenv.Must(parse(text)).BugReport()); string(again) != string(text) {
			t.Errorf("the report's facts give another report:\n%s", again)
		}
	})
}

func TestReportOfInventedResults(t *testing.T) {
	direct, staged := stages.Path{Link: "rdma", Producer: "dmabuf", Consumer: "dmabuf", ZeroCopy: true}, stages.Path{Link: "rdma", Producer: "staged", Consumer: "staged"}
	step := func(name, mode string, path stages.Path, seconds float64) StepResult { // 1 GB after the first frame
		return StepResult{Step: name, Link: "rdma", Mode: mode, Path: path, Frames: 5, Bytes: 1250e6, Seconds: seconds}
	}
	f := fixture(t, "c-working-pair")
	f.Peer = &Peer{Name: "a", Host: "far", FactsError: "too large for NATS", Steps: []StepResult{
		step(stepSend, "", direct, 1), step(stepReceive, "", direct, 0.1), {Step: stepEcho, Link: "rdma", P50: 7 * time.Microsecond, P99: 9 * time.Microsecond},
		step(stepSend, "staged", staged, 0.25), step(stepReceive, "staged", staged, 0.095), {Step: stepEcho, Link: "rdma", Mode: "staged", Error: "cut\x1b[2J"},
		{Step: stepSend, Link: "tcp", Error: "refused"}, {Step: stepReceive, Link: "rdma", Mode: "dmabuf", Error: "wrong bytes"},
	}}
	r := Diagnose(f)
	expectation{byDMABuf, nil, map[string]string{
		"peer.staged.send": "warn to far: staging made 4 GB/s|only 1 GB/s|bench --compare", "peer.tcp.send": "warn refused",
		"peer.rdma.dmabuf.receive": "fail worked once|wrong bytes",
	}}.check(t, r)
	if s := r.Streams[1]; s.P50 != 7 || s.P99 != 9 || s.VerifiedBytes != 1250e6 || s.BytesPerSecond != 10e9 {
		t.Errorf("got %+v", s)
	}
	text := string(testenv.Must(f.BugReport()))
	wantWords(t, "the report", text, "rdma staged from far: in the echo, cut|Its facts are missing: too large for NATS")
	if strings.Contains(text, "peer.staged.receive") || strings.Contains(text, "\x1b") {
		t.Errorf("the report warns of 5%%, or has a control character:\n%s", text)
	}

	f.Peer.Error = errPeerGone.Error() // what was measured before then is still evidence
	wantWords(t, "the report", Diagnose(f).String(), "Best path to another host|went away|4 GB/s")
}

func TestServerKeepsToItsOwnMode(t *testing.T) {
	e := &End{GPU: new(gpu.Device), Facts: &Facts{Choice: Choice{RDMAMode: "direct"}}}
	_, err := e.runLocalSide(t.Context(), request{Link: "rdma", Mode: "staged", Step: stepSend}, false)
	wantWords(t, "the error", errorText(err), "--rdma-mode is direct")
}
