// Package linktest is the conformance suite that every link must pass (suite.go and mailbox.go), and a way to connect both ends of a link in
// one process (pair.go). Only tests import it.
package linktest

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Timeout limits every wait. It only ends a hung test, and measures nothing.
const Timeout = 90 * time.Second

// A Setup is one link between two kinds of memory.
type Setup struct {
	Kind               link.Kind
	From, To           gpu.Memory
	Producer, Consumer link.Options
	SideDataSize       int
	Lend               bool      // the consumer maps the producer's ring
	Want               link.Path // Why is not compared
}

// A Pair is both ends of a connection in one process, closed when the test ends.
type Pair struct {
	Source   link.Ring // the producer's slots, laid out like the consumer's
	Ring     link.Ring
	Listener link.Listener
	Sender   link.Sender
	Receiver link.Receiver
	Path     link.Path
	// ProducerSide and ConsumerSide record each end's events.
	ProducerSide, ConsumerSide *Recorder
}

// NewPair allocates both rings, and listens.
func NewPair(t testing.TB, s Setup, slots, slotSize int) *Pair {
	t.Helper()
	layout := testenv.Must(gpuring.NewLayout(slots, slotSize))
	if s.Lend {
		return newLendingPair(t, s, layout)
	}
	source := testenv.Must(s.From.Alloc(link.RingBytes(layout)))
	t.Cleanup(func() { testenv.NoError(t, source.Free()) })
	alloc := s.To.Alloc
	if s.Kind.Name == link.Local {
		alloc = s.To.AllocShared
	}
	ring := testenv.Must(alloc(link.RingBytes(layout)))
	t.Cleanup(func() { testenv.NoError(t, ring.Free()) })

	p := &Pair{Source: link.Ring{Buffer: source, Layout: layout}, Ring: link.Ring{Buffer: ring, Layout: layout}}
	p.Source.SideData, p.Ring.SideData = link.NewArena(slots, s.SideDataSize), link.NewArena(slots, s.SideDataSize)
	p.Listener = testenv.Must(s.Kind.Listen(link.Source{Buffer: source, Slots: slots, SlotSize: slotSize, SideDataSize: s.SideDataSize}, logged(t, s.Producer)))
	t.Cleanup(func() { testenv.NoError(t, p.Listener.Close()) })
	return p
}

func logged(t testing.TB, o link.Options) link.Options {
	if o.OnFallback == nil {
		o.OnFallback = func(reason string) { t.Log("fallback:", reason) }
	}
	return o
}

// Connect dials and starts a connection, as a stream does, but without NATS.
func (p *Pair) Connect(t testing.TB, s Setup) error {
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	defer cancel()
	var sender link.Sender
	var established chan error
	abandon := func() {
		if sender != nil {
			sender.Close()
			<-established
			sender = nil
		}
	}
	join := func(_ context.Context, request, reply any) error {
		abandon()
		accepted, answer, err := p.Listener.Accept(marshal(request), p.Ring.Layout)
		if err != nil {
			return errors.New(err.Error()) // only the text crosses NATS
		}
		done := make(chan error, 1)
		go func() { done <- accepted.Establish(ctx) }()
		sender, established = accepted, done
		return json.Unmarshal(marshal(answer), reply)
	}
	receiver, path, err := s.Kind.Dial(ctx, marshal(p.Listener.Offer()), join, p.Ring, logged(t, s.Consumer))
	if err != nil {
		abandon()
		return err
	}
	if lender, ok := sender.(link.Lender); ok {
		t.Cleanup(lender.Forget)
	}
	t.Cleanup(func() { sender.Close(); receiver.Close() })
	if err := <-established; err != nil {
		return err
	}
	p.Sender, p.Receiver, p.Path = sender, receiver, path
	p.ProducerSide, p.ConsumerSide = newRecorder(), newRecorder()
	sender.Start(p.ProducerSide)
	receiver.Start(p.ConsumerSide)
	return nil
}

// Connected returns a pair that is ready for grants.
func Connected(t testing.TB, s Setup, slots, slotSize int) *Pair {
	t.Helper()
	p := NewPair(t, s, slots, slotSize)
	testenv.NoError(t, p.Connect(t, s))
	return p
}

func marshal(v any) json.RawMessage { return testenv.Must(json.Marshal(v)) }

// Seen holds the events that one end has received.
type Seen struct {
	Sent     int
	Count    int             // of arrivals
	Arrivals []link.Transfer // unless the recorder only counts
	Messages [][]byte        // unless the recorder only counts
	Broken   []error
}

// A Recorder records the events of either end.
type Recorder struct {
	mu        sync.Mutex
	seen      Seen
	countOnly bool
	onArrival func(link.Transfer)
	changed   link.Wakeup
	timer     *time.Timer
}

func newRecorder() *Recorder {
	return &Recorder{changed: make(link.Wakeup, 1), timer: time.NewTimer(Timeout)}
}

func (r *Recorder) unlock() {
	r.mu.Unlock()
	r.changed.Signal()
}

// CountOnly stops the recorder from keeping arrivals and messages, and so from allocating.
func (r *Recorder) CountOnly() {
	r.mu.Lock()
	defer r.unlock()
	r.countOnly = true
}

// OnArrival makes the recorder call f with each transfer, at the moment when the link reports it.
func (r *Recorder) OnArrival(f func(link.Transfer)) {
	r.mu.Lock()
	defer r.unlock()
	r.onArrival = f
}

// Message implements link.Events.
func (r *Recorder) Message(m []byte) {
	r.mu.Lock()
	defer r.unlock()
	if !r.countOnly {
		r.seen.Messages = append(r.seen.Messages, slices.Clone(m))
	}
}

// Broken implements link.Events.
func (r *Recorder) Broken(err error) {
	r.mu.Lock()
	defer r.unlock()
	r.seen.Broken = append(r.seen.Broken, err)
}

// Sent implements link.SenderEvents.
func (r *Recorder) Sent(n int) {
	r.mu.Lock()
	defer r.unlock()
	r.seen.Sent += n
}

// Arrived implements link.ReceiverEvents.
func (r *Recorder) Arrived(transfers []link.Transfer) {
	r.mu.Lock()
	defer r.unlock()
	for i := 0; r.onArrival != nil && i < len(transfers); i++ {
		r.onArrival(transfers[i])
	}
	r.seen.Count += len(transfers)
	if !r.countOnly {
		r.seen.Arrivals = append(r.seen.Arrivals, transfers...)
	}
}

// Seen returns what has been reported so far.
func (r *Recorder) Seen() Seen {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.seen
}

// Await waits until done is true. It fails the test if the connection breaks before that.
func (r *Recorder) Await(t testing.TB, what string, done func(Seen) bool) Seen {
	r.timer.Reset(Timeout)
	for {
		seen := r.Seen()
		if done(seen) {
			return seen
		}
		if len(seen.Broken) > 0 {
			t.Fatalf("the connection broke before %s: %v", what, seen.Broken[0])
		}
		select {
		case <-r.changed:
		case <-r.timer.C:
			t.Fatalf("still waiting for %s: %d sent, %d arrived", what, seen.Sent, seen.Count)
		}
	}
}
