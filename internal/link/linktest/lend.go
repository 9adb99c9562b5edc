package linktest

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// newLendingPair is NewPair for a consumer that maps the producer's ring.
func newLendingPair(t testing.TB, s Setup, layout gpuring.Layout) *Pair {
	source := testenv.Must(s.From.AllocShared(layout.Bytes()))
	t.Cleanup(func() { testenv.NoError(t, source.Free()) })
	p := &Pair{Source: link.Ring{Buffer: source, Layout: layout, SideData: link.NewArena(layout.Slots, s.SideDataSize)}}
	lent := link.Source{Buffer: source, Slots: layout.Slots, SlotSize: layout.SlotSize, SideDataSize: s.SideDataSize, Shared: layout}
	p.Listener = testenv.Must(s.Kind.Listen(lent, logged(t, s.Producer)))
	t.Cleanup(func() { testenv.NoError(t, p.Listener.Close()) })

	var sender link.Sender
	established := make(chan error, 1)
	p.Ring = testenv.Must(s.Kind.Map(t.Context(), marshal(p.Listener.Offer()), func(ctx context.Context, request, reply any) error {
		accepted, answer, err := p.Listener.Accept(marshal(request), layout)
		testenv.NoError(t, err)
		sender = accepted
		go func() { established <- sender.Establish(t.Context()) }()
		return json.Unmarshal(marshal(answer), reply)
	}, s.To, layout.SlotSize))
	t.Cleanup(func() { testenv.NoError(t, p.Ring.Buffer.Free()) })
	testenv.NoError(t, errors.Join(<-established, sender.Close()))
	p.Ring.SideData = link.NewArena(layout.Slots, s.SideDataSize)
	return p
}

// testLending sends frames from any slot for any token, and checks that each is where its descriptor says.
func testLending(t *testing.T, s Setup, slots, slotSize, frames int) {
	p, random := Connected(t, s, slots, slotSize), rand.New(rand.NewPCG(1, 2))
	p.CheckOnArrival(t)
	for sent := 0; sent < frames; {
		from, tokens := random.Perm(slots), random.Perm(slots)[:1+random.IntN(slots)]
		testenv.NoError(t, p.Receiver.Grant(tokens))
		var batch []link.Transfer
		for i, token := range tokens {
			batch = append(batch, p.Fill(t, from[i], token, uint64(sent), []int{slotSize, 0, random.IntN(slotSize)}[sent%3]))
			sent++
		}
		testenv.NoError(t, p.Sender.Write(batch))
		p.ProducerSide.Await(t, "the frames to be sent", func(s Seen) bool { return s.Sent >= sent })
		seen := p.ConsumerSide.Await(t, "the frames to arrive", func(s Seen) bool { return s.Count >= sent })
		for i, a := range seen.Arrivals[sent-len(tokens):] {
			if a.Slot != tokens[i] || int(a.Descriptor.SourceSlot) != from[i] {
				t.Fatalf("a frame from slot %d for token %d came from %d for %d", from[i], tokens[i], a.Descriptor.SourceSlot, a.Slot)
			}
		}
	}
}

func testUnmapped(t *testing.T, s Setup) {
	p := Connected(t, s, 2, 64)
	lender := p.Sender.(link.Lender)
	testenv.NoError(t, errors.Join(p.Receiver.Close(), p.Sender.Close()))
	if !lender.Mapped() {
		t.Error("the end of the connection is taken for the end of the mapping")
	}
	testenv.NoError(t, p.Ring.Buffer.Free())
	for start := time.Now(); lender.Mapped(); time.Sleep(time.Millisecond) { // a child process has the pipe until its exec
		if time.Since(start) > Timeout {
			t.Fatal("the ring still counts as mapped")
		}
	}
}

func testOutsideTheRing(t *testing.T, s Setup) {
	p := NewPair(t, s, 2, 64)
	p.Ring.SourceSlots = 1
	testenv.NoError(t, p.Connect(t, s))
	testenv.NoError(t, p.Receiver.Grant([]int{0}))
	testenv.NoError(t, p.Sender.Write([]link.Transfer{p.Fill(t, 1, 0, 1, 64)}))
	seen := p.ConsumerSide.Await(t, "a refusal", func(s Seen) bool { return len(s.Broken)+s.Count > 0 })
	if seen.Count > 0 || !errors.Is(seen.Broken[0], flow.ErrProtocol) {
		t.Fatalf("got %+v", seen)
	}
}
