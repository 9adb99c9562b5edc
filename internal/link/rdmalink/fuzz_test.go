package rdmalink

import (
	"context"
	"encoding/json"
	"errors"
	"testing"

	"pgregory.net/rapid"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

// In the fuzz targets that use a rig, the mock NIC also fails the test for a leak, or for anything that a NIC would refuse.

const (
	someEndpoint  = `{"gid":{"addr":"192.0.2.2","type":"RoCE v2"},"qpn":7,"psn":9,"mtu":1024,"max_message":65536}`
	someEndpoints = `"control":` + someEndpoint + `,"data":` + someEndpoint
	someRemote    = `{"addr":"4096","size":65536,"key":1}`
	someRequest   = `{"port":"producer0:1","gid":{"addr":"192.0.2.1","type":"RoCE v2"},` + someEndpoints +
		`,"mode":"staged","ring":` + someRemote + `,"records":` + someRemote + `,"chunk":64,"at_least":"host","avoid":["dmabuf"]}`
	someOffer = `{"ports":[{"name":"producer0:1","distance":2,"modes":[{"mode":"host"}],"gids":[{"addr":"192.0.2.1","type":"RoCE v2"},{"addr":"fe80::1","type":"RoCE v1"}]}]}`
	someReply = `{` + someEndpoints + `,"mode":"host","why":"x","nonce":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="}`
)

func FuzzAccept(f *testing.F) {
	f.Add(someRequest)
	f.Add(`{"mode":"host","chunk":-1}`)
	f.Fuzz(func(t *testing.T, text string) {
		r := newRig(t)
		p := linktest.NewPair(t, r.Setup, 2, 1000)
		s, _, err := p.Listener.Accept(json.RawMessage(text), p.Ring.Layout)
		if text == someRequest {
			testenv.NoError(t, err)
		}
		if err == nil {
			// Whatever was accepted must let a frame be posted.
			testenv.NoError(t, errors.Join(s.Write([]link.Transfer{p.Fill(t, 0, 1, 1, 1000)}), s.Close()))
		}
	})
}

func FuzzDial(f *testing.F) {
	f.Add(someOffer, someReply)
	f.Add(`{"ports":[{"name":"\u001b[2J"}]}`, `{"nonce":""}`)
	f.Fuzz(func(t *testing.T, offer, reply string) {
		r := newRig(t)
		r.RetryTimeout = 0
		p := linktest.NewPair(t, r.Setup, 2, 64)
		joins := 0
		join := func(_ context.Context, _, into any) error {
			joins++
			_ = json.Unmarshal([]byte(reply), into) // whatever of it decodes
			return nil
		}
		_, _, err := dial(t.Context(), json.RawMessage(offer), join, p.Ring, r.Consumer)
		if err == nil || joins > maxRoutes || err.Error() != printable(err.Error(), 1<<20) {
			t.Fatalf("after %d joins without a producer: %q", joins, err)
		}
		if offer == someOffer && reply == someReply && !errors.Is(err, rdma.RetryExceeded) {
			t.Fatalf("the seed did not get as far as the hello: %v", err)
		}
	})
}

// The peer writes descriptors and notifies at will. Only granted slots may be copied or reported, in order.
func FuzzNotifications(f *testing.F) {
	descriptor := make([]byte, flow.DescriptorSize)
	(&flow.Descriptor{Sequence: 1<<32 + 5, Length: 250, SideDataLength: 28}).Encode(descriptor)
	f.Add(descriptor, []byte{5, 5, 5, 5, 5, 5, 5}, uint8(100))
	f.Add(descriptor, []byte{5, 6}, uint8(0))
	f.Fuzz(func(t *testing.T, descriptor, immediates []byte, chunk uint8) {
		layout, granted := gpuring.Layout{Slots: 3, SlotSize: 300, Stride: 512}, []int{2, 0}
		const sideDataSize = 28
		ring := link.Ring{Layout: layout, SideData: link.NewArena(layout.Slots, sideDataSize)}
		g := grantLog{ring: ring, chunk: int(chunk), records: make([]byte, recordBytes(layout, sideDataSize))}
		receives, err := g.grant(granted)
		testenv.NoError(t, err)
		var whole []link.Transfer
		covered := 0
		for i, imm := range immediates {
			for slot := range layout.Slots {
				copy(g.records[slot*link.RecordSize(sideDataSize):][:link.RecordSize(sideDataSize)], descriptor[min(i/4, len(descriptor)):])
			}
			before := len(whole)
			var lo, hi int
			if whole, lo, hi, err = g.notified(rdma.Completion{Kind: rdma.Notified, Imm: uint32(imm)}, whole); err != nil {
				if !errors.Is(err, flow.ErrProtocol) {
					t.Fatal(err)
				}
				return
			}
			start := granted[before] * layout.Stride
			if lo != start+covered || hi < lo || hi > start+layout.SlotSize || i >= receives {
				t.Fatalf("notification %d of %d covers %d to %d, for the slot at %d", i, receives, lo, hi, start)
			}
			covered = hi - start
			if len(whole) > before {
				if a := whole[before]; a.Slot != granted[before] || int(a.Descriptor.Length) != covered || uint32(a.Descriptor.Sequence) != uint32(imm) {
					t.Fatalf("after %d bytes: %+v", covered, a)
				}
				covered = 0
			}
		}
	})
}

func FuzzControlPacket(f *testing.F) {
	f.Add([]byte{packetMessage, 3, 0, 0, 0, 'x'}, uint32(1), uint8(5))
	f.Add([]byte{packetAck, 2, 0, 0, 0}, uint32(1<<32-2), uint8(3))
	f.Fuzz(func(t *testing.T, packet []byte, acked uint32, open uint8) {
		w := window{sent: acked + uint32(open%windowSize), acked: acked}
		_, body, err := w.receive(packet)
		if w.sent-w.acked > uint32(open%windowSize) || err == nil && len(body) != len(packet)-headerSize {
			t.Fatalf("window %+v, body %q", w, body)
		}
	})
}

// Under any schedule no packet finds the peer without a receive, and when the wires are empty both ends can send.
func TestWindowNeitherOverrunsNorSticks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const start = 1<<32 - 50
		ends := [2]window{{start, start, start, start}, {start, start, start, start}}
		var wires [2][][]byte // from each end
		send := func(from int, kind byte) {
			if w := &ends[from]; w.canSend(kind) {
				wires[from] = append(wires[from], w.encode(nil, kind, nil))
				w.didSend()
			}
			if len(wires[from]) > windowSize {
				t.Fatal("more packets than receives")
			}
		}
		read := func(to, n int) {
			for wire := &wires[1-to]; n > 0 && len(*wire) > 0; n, *wire = n-1, (*wire)[1:] {
				if _, _, err := ends[to].receive((*wire)[0]); err != nil {
					t.Fatal(err)
				}
			}
			send(to, packetAck)
		}
		for range 60 {
			end, n := rapid.IntRange(0, 1).Draw(t, "end"), rapid.IntRange(1, 40).Draw(t, "n")
			if rapid.Bool().Draw(t, "read") {
				read(end, n)
				continue
			}
			for range n {
				send(end, packetMessage)
			}
		}
		for rounds := 0; len(wires[0])+len(wires[1]) > 0; rounds++ {
			if rounds > 10 {
				t.Fatal("the acks never end")
			}
			read(0, windowSize)
			read(1, windowSize)
		}
		if !ends[0].canSend(packetMessage) || !ends[1].canSend(packetMessage) {
			t.Fatalf("stuck: %+v", ends)
		}
	})
}
