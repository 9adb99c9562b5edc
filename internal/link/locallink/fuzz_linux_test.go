package locallink

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/link/sock"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A join's nonce always fits the probe area, or it is refused.
func FuzzRequest(f *testing.F) {
	token := `"token_sha256":"` + sock.NewToken().Hash() + `"`
	for _, text := range []string{`{"nonce":"n","gpu":"GPU-0",` + token + `}`, `{"nonce":"` + strings.Repeat("n", link.ProbeSize+1) + `",` + token + `}`, `{"nonce":"n"}`} {
		f.Add([]byte(text))
	}
	p := linktest.NewPair(f, linktest.Setup{Kind: Kind}, 2, 64)
	f.Fuzz(func(t *testing.T, text []byte) {
		s, _, err := p.Listener.Accept(text, p.Ring.Layout)
		if err != nil {
			return
		}
		defer s.Close()
		if r := s.(*sender).request; r.Nonce == "" || len(r.Nonce) > link.ProbeSize || len(r.TokenHash) != 64 {
			t.Fatalf("it took %+v", r)
		}
	})
}

type arrivals struct {
	link.Events
	all []link.Transfer
}

func (a *arrivals) Arrived(t []link.Transfer) { a.all = append(a.all, t...) }

// Whatever the producer writes to the shared queue, frames arrive only in granted slots, and fit them.
func FuzzSharedQueue(f *testing.F) {
	layout := gpuring.Layout{Slots: 4, SlotSize: 100, Stride: 256}
	const sideDataSize = 50
	seed := func(posted uint64, descriptors ...flow.Descriptor) {
		b := make([]byte, queueSize(layout, sideDataSize))
		binary.LittleEndian.PutUint64(b, posted)
		for i, d := range descriptors {
			d.Encode(b[queueHeader+i*recordSize(sideDataSize):])
		}
		f.Add(b)
	}
	seed(2, flow.Descriptor{Length: 100}, flow.Descriptor{SideDataLength: sideDataSize})
	seed(2, flow.Descriptor{}, flow.Descriptor{Length: 101})
	seed(1, flow.Descriptor{SideDataLength: sideDataSize + 1})
	seed(4)
	seed(1<<64 - 1)

	// A connection whose producer has gone, so that the receiver returns in place of sleeping.
	conn, err := sock.Dial(f.Context(), "unix", "", sock.NoUpgrade, sock.NewToken(), 0)
	testenv.NoError(f, err)
	wakeups, far := net.Pipe()
	far.Close()
	conn.Sockets = []net.Conn{wakeups, wakeups}
	defer conn.Close()

	f.Fuzz(func(t *testing.T, written []byte) {
		data, granted := make([]byte, queueSize(layout, sideDataSize)), []int{3, 0, 2}
		copy(data, written)
		ring := link.Ring{Layout: layout, SideData: link.NewArena(layout.Slots, sideDataSize)}
		r, got := &receiver{Conn: conn, ring: ring, queue: newSharedQueue(data, layout)}, &arrivals{}
		_ = r.Grant(granted)
		err := r.receive(got)
		if honest := uint64(len(got.all)) == r.queue.count(); honest == errors.Is(err, flow.ErrProtocol) {
			t.Fatalf("%d of %d frames arrived, and then: %v", len(got.all), r.queue.count(), err)
		}
		for i, a := range got.all {
			if slices.Index(granted, a.Slot) != i || int(a.Descriptor.Length) > layout.SlotSize || len(a.SideData) > sideDataSize {
				t.Fatalf("arrival %d is %+v", i, a)
			}
		}
	})
}

// Whatever the consumer writes to the mailbox, the producer gets its own copy of at most one buffer, or an error.
func FuzzMailbox(f *testing.F) {
	for _, word := range []uint64{0, mailUnread, mailUnread | 200 | flow.MaxMessage<<mailLengthShift, mailUnread | (flow.MaxMessage+1)<<mailLengthShift, 1<<64 - 1} {
		f.Add(word, true)
	}
	layout := gpuring.Layout{Slots: 1, SlotSize: 1, Stride: 256}
	f.Fuzz(func(t *testing.T, word uint64, wake bool) {
		data := bytes.Repeat([]byte{7}, queueSize(layout, 0))
		s := &sender{queue: newSharedQueue(data, layout)}
		*s.queue.mailbox = word
		got, err := s.Collect(wake)
		clear(data)
		length, unread := word>>16, word&256 != 0
		if valid := length >= 1 && length <= 1024; errors.Is(err, flow.ErrProtocol) != (unread && !valid) {
			t.Fatalf("a length of %d gave %v", length, err)
		} else if !unread || !valid {
			length = 0
		}
		if !bytes.Equal(got, bytes.Repeat([]byte{7}, int(length))) {
			t.Fatalf("got %d bytes, want a copy of %d", len(got), length)
		}
	})
}
