//go:build linux

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A stranger does a consumer's part by hand, so that it can get it wrong.
type stranger struct {
	*rig
	s     *source
	offer control.Offer
	ring  link.Ring
}

// withStranger runs a test beside a stream, which must lose nothing.
func withStranger(t *testing.T, test func(*stranger)) { withStrangerAndTimeout(t, 0, test) }

func withStrangerAndTimeout(t *testing.T, setupTimeout time.Duration, test func(*stranger)) {
	onEachLink(t, func(r *rig) {
		r.setupTimeout = setupTimeout
		x := &stranger{rig: r, s: r.source(small, "--slots=16", noEviction)}
		c := r.sink("--slots=8")
		x.s.flow(c)
		c.more(5)
		testenv.NoError(r, x.request(control.VerbDescribe, &control.Header{}, &x.offer))
		layout, err := gpuring.NewLayout(2, small)
		testenv.NoError(r, err)
		buffer, err := gpu.Host.AllocShared(link.RingBytes(layout))
		testenv.NoError(r, err)
		defer func() { _ = buffer.Free() }()
		x.ring = link.Ring{Buffer: buffer, Layout: layout, SideData: link.NewArena(layout.Slots, x.offer.SideDataBytes)}

		memory := r.memory(x.s.Process)
		test(x)
		r.checkMemory("the producer", x.s.Process, memory, either(onVerbs, 160.0, 48))
		c.more(5)
		sent := x.s.end()
		if own := c.hasAll(sent); own.Reconnects > 0 {
			r.Errorf("the consumer had to reconnect: %+v", own)
		}
	})
}

func (x *stranger) request(verb string, request, reply control.Message) error {
	return x.control().Request(x.Context(), proctest.Patience, verb, request, reply)
}

func (x *stranger) newJoin(name string, request json.RawMessage) *control.Join {
	l := x.ring.Layout
	return &control.Join{
		Header: control.Header{Epoch: x.offer.Epoch}, Consumer: control.Process{Host: name, PID: 7}, Member: control.NewID(),
		Connection: control.NewID(), Slots: l.Slots, SlotBytes: l.SlotSize, Stride: l.Stride, Ring: x.offer.Ring,
		Link: x.link, Request: request,
	}
}

// dial makes a connection as far as the probe, with a chance to change the link's request on its way.
func (x *stranger) dial(name string, change func(request map[string]any) error) (link.Receiver, error) {
	kind := map[string]link.Kind{link.Local: locallink.Kind, link.TCP: tcplink.Kind, link.RDMA: rdmalink.Kind}[x.link]
	receiver, _, err := kind.Dial(x.Context(), x.offer.Links[x.link], func(_ context.Context, request, reply any) error {
		var fields map[string]any
		text, err := json.Marshal(request)
		testenv.NoError(x, errors.Join(err, json.Unmarshal(text, &fields)))
		if err := change(fields); err != nil {
			return err
		}
		text, err = json.Marshal(fields)
		testenv.NoError(x, err)
		var accept control.Accept
		if err := x.request(control.VerbJoin, x.newJoin(name, text), &accept); err != nil {
			return err
		}
		return json.Unmarshal(accept.Reply, reply)
	}, x.ring, link.Options{OnFallback: func(string) {}})
	return receiver, err
}

// refused waits for the producer's log line. That lets only ten a second through, so it may take another try.
func (x *stranger) refused(try func(), texts ...string) {
	x.Helper()
	x.eventually(fmt.Sprintf("a refusal with %q", texts), func() bool {
		try()
		time.Sleep(150 * time.Millisecond)
		return logged(x.s.Process, append(texts, "refused a peer")...)
	})
}

// knock opens one of the link's sockets, and returns it with the name by which the producer knows it.
func (x *stranger) knock(hello string) (net.Conn, string) {
	var offer struct{ Address, Socket string }
	testenv.NoError(x, json.Unmarshal(x.offer.Links[x.link], &offer))
	socket, err := net.Dial(either(x.link == link.TCP, "tcp", "unix"), offer.Address+offer.Socket)
	testenv.NoError(x, err)
	x.Cleanup(func() { socket.Close() })
	_, _ = io.WriteString(socket, hello) // it may have been closed already
	return socket, either(x.link == link.TCP, "peer=127.0.0.1:", fmt.Sprintf("process %d ", os.Getpid()))
}

func (x *stranger) awaitClose(socket net.Conn) {
	x.Helper()
	testenv.NoError(x, socket.SetDeadline(time.Now().Add(proctest.Patience)))
	if n, err := io.Copy(io.Discard, socket); n > 1 || errors.Is(err, os.ErrDeadlineExceeded) { // tcp says in a byte whether it needs TLS
		x.Fatalf("a stranger was sent %d bytes, and then: %v", n, err)
	}
}

func TestAWrongTokenOrAnOldKeyIsRefused(t *testing.T) {
	withStranger(t, func(x *stranger) {
		var old map[string]any
		receiver, err := x.dial("earlier", func(request map[string]any) error { old = request; return nil })
		testenv.NoError(x, err)
		testenv.NoError(x, receiver.Close())
		if x.link == link.RDMA {
			began := time.Now()
			_, err := x.dial("forgetful", func(request map[string]any) error { request["ring"] = old["ring"]; return nil })
			x.logTime("the refusal", began)
			if err == nil || !strings.Contains(err.Error(), "remote access") {
				x.Errorf("a join with an old key: %v", err)
			}
			x.awaitLine(x.s.Process, "refused a peer", "forgetful/7", "remote access")
			return
		}
		// What a join shows of a token opens nothing.
		for _, token := range []string{strings.Repeat("A", 26), old["token_sha256"].(string)[:26]} {
			began := time.Now()
			socket, name := x.knock("penstock2" + either(x.link == link.TCP, "p", "") + "\x00" + token)
			x.awaitClose(socket)
			x.logTime("the refusal", began)
			x.awaitLine(x.s.Process, "refused a peer", name, "token is wrong, used or expired")
			x.neverSays(x.s.Process, token)
		}
	})
}

func TestAbsurdMessagesAreRefused(t *testing.T) {
	withStranger(t, func(x *stranger) {
		for want, change := range map[string]func(*control.Join){
			"a ring of 1099511627776 slots":     func(j *control.Join) { j.Slots = 1 << 40 },
			"a ring of -1 slots":                func(j *control.Join) { j.Slots = -1 },
			"slots of 1152921504606846976":      func(j *control.Join) { j.SlotBytes = 1 << 60 },
			"stride of 9223372036854775807":     func(j *control.Join) { j.Stride = 1<<63 - 1 },
			"smoke-signals\\\" was not offered": func(j *control.Join) { j.Link = "smoke-signals" },
		} {
			join := x.newJoin("absurd\n\x1b[2J", json.RawMessage(`{}`))
			change(join)
			x.refused(func() {
				if err := x.request(control.VerbJoin, join, &control.Accept{}); err == nil || !strings.Contains(err.Error(), strings.ReplaceAll(want, `\`, "")) {
					x.Fatalf("got %v, not %q", err, want)
				}
			}, "absurd", want)
		}
		x.neverSays(x.s.Process, "\x1b")

		for want, message := range map[string][]byte{
			"speaks protocol version 1, and this side version 2": []byte(`{"version": 1, "slots": "many"}`),
			"not a Penstock message":                             []byte(`{"version": 2, "epoch": [`),
			"a message of 1000000 bytes":                         bytes.Repeat([]byte("["), 1e6),
		} {
			for _, verb := range []string{control.VerbDescribe, control.VerbJoin} {
				inbox, subject := x.control().Subject("reply")+".stranger", x.control().Subject(verb)
				replies, err := x.nc.SubscribeSync(inbox)
				testenv.NoError(x, err)
				x.refused(func() { testenv.NoError(x, x.nc.PublishRequest(subject, inbox, message)) }, subject, want)
				reply, err := replies.NextMsg(proctest.Patience)
				if testenv.NoError(x, errors.Join(err, replies.Unsubscribe())); !strings.Contains(string(reply.Data), `"denied"`) {
					x.Errorf("the answer to %s is %s", verb, reply.Data)
				}
			}
		}

		credit := x.control().Subject(control.VerbCredit)
		x.refused(func() { testenv.NoError(x, x.nc.Publish(credit, make([]byte, 1e6))) }, credit, "a message of 1000000 bytes")
		lines, began := strings.Count(x.s.Log(), "\n"), time.Now()
		for range either(onVerbs, 2000, 50000) {
			testenv.NoError(x, x.nc.Publish(credit, noise[:500]))
		}
		x.awaitConsumers(1)
		if n := strings.Count(x.s.Log(), "\n") - lines; float64(n) > 12*(time.Since(began).Seconds()+2) {
			x.Errorf("a flood made %d log lines in %v", n, time.Since(began))
		}
	})
}

func TestSilentSocketsAreClosedAndKeepNobodyOut(t *testing.T) {
	if onVerbs {
		t.Skip("rdma listens on no socket")
	}
	withStranger(t, func(x *stranger) {
		began := time.Now()
		socket, name := x.knock("")
		x.awaitClose(socket)
		x.logTime("the refusal", began)
		x.awaitLine(x.s.Process, "refused a peer", name, "no hello within 2s")
		socket, _ = x.knock("GET / HTTP/1.1\r\n\r\n")
		x.awaitClose(socket)
		x.awaitLine(x.s.Process, "refused a peer", name, "does not speak version 2")

		before := x.holdings(x.s.Process)
		for range 2000 {
			x.knock("")
		}
		x.consumer("--frames=1").Exits(0)
		x.eventually("the sockets to be closed", func() bool { return x.holdings(x.s.Process).within(before) })
	})
}

// halfOpen sends n joins that it never finishes, and returns how many the producer accepted.
func (x *stranger) halfOpen(request map[string]any, n int) (accepted int) {
	for range n {
		request["token_sha256"] = fmt.Sprintf("%064d", accepted)
		err := x.request(control.VerbJoin, x.newJoin("mute", testenv.Must(json.Marshal(request))), &control.Accept{})
		if refusal, ok := errors.AsType[*control.Refusal](err); !ok || refusal.Code != control.Busy {
			testenv.NoError(x, err)
			accepted++
		}
	}
	return accepted
}

// linkRequest returns what the link would put in a join, without sending one.
func (x *stranger) linkRequest() (request map[string]any) {
	_, _ = x.dial("", func(r map[string]any) error { request = r; return errors.New("only its request is wanted") })
	return request
}

func TestHalfOpenJoinsAreLimited(t *testing.T) {
	if onVerbs && !full {
		t.Skip("making 256 queue pairs is slow on Soft-RoCE")
	}
	withStrangerAndTimeout(t, time.Hour, func(x *stranger) {
		if accepted := x.halfOpen(x.linkRequest(), 300); accepted != 256 {
			x.Errorf("%d joins are half open, want 256", accepted)
		}
	})
}

func TestHalfOpenJoinsExpire(t *testing.T) {
	withStrangerAndTimeout(t, setupTimeout, func(x *stranger) {
		x.consumer("--frames=1").Exits(0)
		request := x.linkRequest()
		x.awaitConsumers(1)
		before := x.holdings(x.s.Process)
		x.halfOpen(request, either(onVerbs && !full, 8, 300))
		x.consumer("--frames=1").Exits(0) // it asks until there is room
		x.awaitLine(x.s.Process, "refused a peer", "mute/7", "within "+setupTimeout.String())
		x.eventually("the joins to expire", func() bool { return x.holdings(x.s.Process).within(before) })
	})
}
