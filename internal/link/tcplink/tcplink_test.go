package tcplink

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/link/sock"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestConformance(t *testing.T) {
	for _, n := range []int{1, 4} {
		t.Run(fmt.Sprint(n, "-sockets"), func(t *testing.T) {
			linktest.RunEverywhere(t, linktest.Setup{Kind: Kind, Consumer: link.Options{Connections: n}}, link.Staged)
		})
	}
	t.Run("encrypted", func(t *testing.T) {
		linktest.RunEverywhere(t, linktest.Setup{Kind: Kind, Consumer: link.Options{Connections: 3, RequireEncrypted: true}}, link.Staged)
	})
}

func TestUnknownClientsAreRefusedAndNamed(t *testing.T) {
	refusals := make(chan string, 8)
	s := linktest.Setup{Kind: Kind}
	s.Producer.OnRefusal = func(peer string, reason error) { refusals <- peer + ": " + reason.Error() }
	p := linktest.NewPair(t, s, 2, 64)
	for hello, want := range map[string]string{
		"": "sent no hello",
		"penstock2p\x00" + strings.Repeat("A", 26): "token is wrong",
		"penstock1\x00" + strings.Repeat("A", 26):  "version 2",
	} {
		client, err := net.Dial("tcp", p.Listener.Offer().(offer).Address)
		testenv.NoError(t, err)
		defer client.Close()
		if _, err := client.Write([]byte(hello)); err != nil {
			t.Fatal(err)
		}
		if err := p.Connect(t, s); err != nil {
			t.Fatalf("a client kept a consumer out: %v", err)
		}
		if n, _ := io.Copy(io.Discard, client); n > 1 { // whether TLS is needed
			t.Errorf("the client was sent %d bytes", n)
		}
		if got := <-refusals; !strings.Contains(got, want) || !strings.HasPrefix(got, client.LocalAddr().String()) {
			t.Errorf("refusal %q, want the client's address and %q", got, want)
		}
	}
}

func TestATokenOpensOneConnectionOnce(t *testing.T) {
	p := linktest.NewPair(t, linktest.Setup{Kind: Kind}, 2, 64)
	token := sock.NewToken()
	join := []byte(`{"connections":1,"token_sha256":"` + token.Hash() + `"}`)
	sender, _, err := p.Listener.Accept(join, p.Ring.Layout)
	testenv.NoError(t, err)
	defer sender.Close()
	if _, _, err := p.Listener.Accept(join, p.Ring.Layout); err == nil {
		t.Error("two joins have one token")
	}
	use := func() *sock.Conn {
		conn, err := sock.Dial(t.Context(), "tcp", p.Listener.Offer().(offer).Address, upgrade(toLoopback, nil, nil), token, 2)
		testenv.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	first := use()
	testenv.NoError(t, errors.Join(sender.Establish(t.Context()), first.AwaitEstablished(t.Context())))
	if use().AwaitEstablished(t.Context()) == nil {
		t.Error("the token worked twice")
	}
}

func TestTheSenderNoticesThatAnIdleDataSocketHasFailed(t *testing.T) {
	p := linktest.Connected(t, linktest.Setup{Kind: Kind}, 2, 64)
	p.Receiver.(*receiver).Sockets[1].Close()
	p.ProducerSide.Await(t, "the break", func(s linktest.Seen) bool { return len(s.Broken) > 0 })
}

func TestAdvertisedAddress(t *testing.T) {
	for advertise, want := range map[string]string{"cam.example:7": "cam.example:7", "cam.example": "cam.example:", "2001:db8::1": "[2001:db8::1]:"} {
		p := linktest.NewPair(t, linktest.Setup{Kind: Kind, Producer: link.Options{Advertise: advertise}}, 1, 1)
		if got := p.Listener.Offer().(offer).Address; !strings.HasPrefix(got, want) || strings.HasSuffix(got, ":") {
			t.Errorf("advertising %s offers %s", advertise, got)
		}
	}
}

func TestDefaultConnectionsFollowTheCoresAndTheFrameSize(t *testing.T) {
	for _, c := range []struct{ slotSize, cores, want int }{
		{1 << 20, 1, 1}, {1 << 20, 2, 2}, {1 << 20, 4, 3}, {1 << 20, 16, 12}, {1 << 20, 128, 12}, {4096, 2, 1}, {4096, 16, 1}, {64 << 10, 16, 3},
	} {
		if got := connectionsFor(c.slotSize, c.cores); got != c.want {
			t.Errorf("slots of %d bytes on %d cores get %d connections, want %d", c.slotSize, c.cores, got, c.want)
		}
	}
}

func TestZeroCopyRulesOutTCP(t *testing.T) {
	o := link.Options{RequireZeroCopy: true}
	_, listenErr := Kind.Listen(link.Source{}, o)
	_, _, dialErr := Kind.Dial(context.Background(), nil, nil, link.Ring{}, o)
	if !errors.Is(listenErr, link.ErrNotZeroCopy) || !errors.Is(dialErr, link.ErrNotZeroCopy) {
		t.Errorf("got %v and %v", listenErr, dialErr)
	}
}

type arrivalFunc struct {
	link.Events
	f func([]link.Transfer)
}

func (a arrivalFunc) Arrived(t []link.Transfer) { a.f(t) }

// Whatever a peer sends on a data socket, it writes only to granted slots, and to none after its frame.
func FuzzSegments(f *testing.F) {
	segment := func(transfer uint64, offset, n int, length, sideData uint32) []byte {
		b := appendHeader(le.AppendUint32(nil, 1), transfer, offset, n, &flow.Descriptor{Length: length, SideDataLength: sideData})
		if offset == 0 {
			n += int(sideData)
		}
		return append(b, bytes.Repeat([]byte{0xff}, n)...)
	}
	f.Add(segment(0, 0, 100, 100, 30))
	f.Add(slices.Concat(segment(1, 50, 50, 100, 7), segment(0, 0, 0, 0, 1), segment(1, 0, 50, 100, 7)))
	f.Add(append(segment(0, 0, 100, 100, 0), segment(0, 0, 100, 100, 0)...))
	f.Add(append(segment(0, 0, 50, 100, 5), segment(0, 0, 50, 100, 5)...))
	f.Add(append(segment(0, 50, 50, 100, 5), segment(0, 50, 50, 100, 5)...))
	f.Add(segment(0, 90, 20, 100, 0))
	f.Add(segment(0, 0, 1, 1, 31))
	f.Add(segment(2, 0, 1, 1, 0))
	f.Fuzz(func(t *testing.T, wire []byte) {
		layout := gpuring.Layout{Slots: 4, SlotSize: 100, Stride: 128}
		memory := make([]byte, link.RingBytes(layout))
		r := &receiver{ring: link.Ring{Buffer: gpu.WrapBytes(memory), Layout: layout, SideData: link.NewArena(4, 30)}}
		open := []int{2, 0}
		_ = r.Grant(open)
		r.events = arrivalFunc{f: func(arrivals []link.Transfer) {
			for _, a := range arrivals {
				if a.Slot != open[0] || a.Descriptor.Length > 100 || len(a.SideData) != int(a.Descriptor.SideDataLength) {
					t.Fatalf("%d bytes arrived in slot %d", a.Descriptor.Length, a.Slot)
				}
				clear(r.ring.Slot(a.Slot, 100).Bytes())
				clear(a.SideData)
				open = open[1:]
			}
		}}
		_ = r.readToHost(bytes.NewReader(wire))
		for _, slot := range open {
			clear(r.ring.Slot(slot, 100).Bytes())
			clear(r.ring.SideData.Slot(slot, 30))
		}
		for slot := range layout.Slots {
			memory = append(memory, r.ring.SideData.Slot(slot, 30)...)
		}
		if !bytes.Equal(memory, make([]byte, len(memory))) {
			t.Fatal("bytes landed outside the open grants")
		}
	})
}
