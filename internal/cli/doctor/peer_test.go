package doctor

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

func newEnd(t *testing.T, url, nic string, device *gpu.Device) *End {
	return &End{Conn: proctest.Connect(t, url), Name: "rack.1", Facts: new(Facts), GPU: device, Options: []stages.Option{stages.Card(nic)}, Window: 20 * time.Millisecond, Log: slog.New(slog.DiscardHandler)}
}

func TestPeerTestOnGPU(t *testing.T) {
	const send, receive = "peer.rdma.send", "peer.rdma.receive"
	for name, c := range map[string]struct {
		change func(far *verbstest.NIC)
		expectation
	}{
		"direct": {func(*verbstest.NIC) {}, expectation{byDMABuf, nil, map[string]string{
			send: "ok B/s|every byte verified|dmabuf to dmabuf", receive: "ok from", "peer.rdma.echo": "ok half the round trip", "peer": "warn is this host",
		}}},
		"the other host stages": {func(far *verbstest.NIC) { far.NoDMABuf, far.NoPeerMem = true, true }, expectation{
			"rdma, dmabuf to staged, not zero-copy", [][]string{{"penstock doctor lists on"}}, map[string]string{send: "warn dmabuf to staged", receive: "warn staged to dmabuf"},
		}},
		"no route": {func(far *verbstest.NIC) { far.Ports[0].Network = 1 }, expectation{tcpOnLoopback, [][]string{{"UDP port 4791"}}, map[string]string{
			send: "fail on the other host|did not answer", receive: "fail here|did not answer", "peer.tcp.send": "ok", "peer.tcp.receive": "ok", "peer.tcp.echo": "ok",
		}}},
	} {
		t.Run(name, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
				near, far := verbstest.NewNIC("near", "192.0.2.1"), verbstest.NewNIC("far", "192.0.2.2")
				c.change(far)
				fabric, url := verbstest.Install(t, near, far), proctest.NATS(t)
				device := fabric.AttachGPU(t, verbstest.GPUOptions{})
				if far.Ports[0].Network == 0 {
					fabric.RetryTimeout = proctest.Patience
				}
				server, served := newEnd(t, url, "far", device), make(chan error, 1)
				go func() { served <- server.Serve(t.Context(), true, 0) }()

				facts := Gather(t.Context(), tree(t, nil), Choice{Device: "near", GPU: new(0)}, Ask)
				facts.Peer = newEnd(t, url, "near", device).Test(t.Context(), proctest.Patience)
				testenv.NoError(t, <-served)
				c.check(t, Diagnose(facts))
			})
		})
	}
}

func TestServerTakesOnePeerAtATimeAndOnlyKnownSteps(t *testing.T) {
	url := proctest.NATS(t)
	client := newEnd(t, url, "", nil)
	wantWords(t, "the error", client.Test(t.Context(), 0).Error, `nobody serves "rack.1"`)

	ctx, stop := context.WithCancel(t.Context())
	server, served := newEnd(t, url, "", nil), make(chan error, 1)
	go func() { served <- server.Serve(ctx, false, 0) }()
	q := request{Session: control.NewID(), Step: stepHello}
	var hello reply
	proctest.Eventually(t, "the server", func() bool { return client.subjects().Request(ctx, time.Second, verbDoctor, &q, &hello) == nil })
	wantWords(t, "the error", client.Test(ctx, 0).Error, "busy")
	q.Epoch, q.Step, q.Link = hello.Epoch, stepSend, "local"
	wantWords(t, "the error", errorText(client.subjects().Request(ctx, proctest.Patience, verbDoctor, &q, &reply{})), `no step "send" on link "local"`)
	q.Link, q.Mode = "rdma", "a.b"
	wantWords(t, "the error", errorText(client.subjects().Request(ctx, proctest.Patience, verbDoctor, &q, &reply{})), `no mode "a.b"`)
	stop()
	testenv.NoError(t, <-served)
}
