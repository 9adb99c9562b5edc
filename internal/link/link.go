// Package link is the one interface behind which rdma, local and tcp move frames.
//
// A connection carries transfers from producer to consumer, and small messages both ways. The
// consumer grants slots, and transfer n lands in the slot of grant n. A link knows nothing of
// policies, credit or liveness: those are package flow's.
//
// Setting up takes one or more round trips, over NATS or an older connection, which the link sees as its own JSON:
//
//	producer                                  consumer
//	Listener.Offer      --- offer --->        Kind.Dial
//	Listener.Accept     <-- request --          calls its Join
//	                    --- reply --->
//	Sender.Establish    <== probe ===>          returns a Receiver
//	Sender.Start        <-- ready ----        Receiver.Start
package link

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
)

// SetupTimeout is how long a half-open connection lasts: from Accept until ready.
const SetupTimeout = 10 * time.Second

// ProbeSize is the size of Ring.Probe.
const ProbeSize = 4096

// ErrNotZeroCopy is wrapped when RequireZeroCopy rules out every way that a link has.
var ErrNotZeroCopy = errors.New("the path would not be zero-copy")

// ErrTurnedAway is wrapped when the producer closed a connection during its set-up. It does that to
// a consumer that was too slow, so joining again may help.
var ErrTurnedAway = errors.New("the producer did not take the connection")

// A Kind is one way to connect.
type Kind struct {
	Name string
	// Listen makes the producer's side. The error says why this machine cannot offer the link.
	Listen func(Source, Options) (Listener, error)
	// Dial makes one connection into the ring and proves it with a probe write. It may call join
	// several times, as it steps down from one way to the next; each call abandons the one before.
	// The error says why the link cannot be had, and what to do about it. After an error the
	// ring's slots are as they were, and nobody can write to them.
	Dial func(ctx context.Context, offer json.RawMessage, join Join, ring Ring, o Options) (Receiver, Path, error)
	// Unfenced says that closing a Receiver cannot stop the producer from writing to granted slots.
	Unfenced bool
}

// Join sends a request, as JSON, to the producer's Listener.Accept, and decodes its reply. If Accept
// fails, Join fails with the same text.
type Join func(ctx context.Context, request, reply any) error

// Options are the user's settings for one end.
type Options struct {
	RequireZeroCopy bool
	// RequireEncrypted has tcp use TLS on loopback too. The caller rules out rdma.
	RequireEncrypted bool
	BusyPoll         bool

	Device       string // rdma: "NAME" or "NAME:PORT"; empty to choose
	GIDIndex     *int   // rdma: nil to choose
	TrafficClass *int   // rdma: nil for the default

	Listen, Advertise string // tcp: HOST:PORT to bind, and HOST[:PORT] to tell consumers if that differs
	NATSAddress       string // tcp: the IP address by which this host reaches NATS; empty if unknown
	Connections       int    // tcp: how many to stripe over; 0 to choose
	Plaintext         bool   // tcp: no TLS, if the peer says so too

	// OnFallback, never nil, is told of each way that was tried or ruled out, with the reason and the
	// fix. The caller logs each text once.
	OnFallback func(reason string)
	// Refused, if set, is told of each stranger that a Listener turns away.
	Refused func(peer string, reason error)
}

// A Source is the producer's ring. Every Transfer's data lies in the buffer, which outlives the
// Listener.
type Source struct {
	Buffer   *gpu.Buffer
	Slots    int
	SlotSize int
}

// A Ring is the consumer's ring. It outlives the Receiver.
type Ring struct {
	Buffer *gpu.Buffer
	Layout gpuring.Layout
}

// RingBytes returns the size of the buffer for a Ring: the slots, then the probe area.
func RingBytes(l gpuring.Layout) int { return ProbeOffset(l) + ProbeSize }

// ProbeOffset returns where the probe area lies in a Ring's buffer.
func ProbeOffset(l gpuring.Layout) int { return l.Slots * l.Stride }

// Slot returns the first n bytes of a slot.
func (r Ring) Slot(i, n int) gpu.Span {
	return r.Buffer.Span().Slice(i*r.Layout.Stride, i*r.Layout.Stride+n)
}

// Probe returns the part of the buffer that belongs to no slot, and takes the probe write.
func (r Ring) Probe() gpu.Span {
	return r.Buffer.Span().Slice(ProbeOffset(r.Layout), RingBytes(r.Layout))
}

// A Listener is the producer's side of one kind of link. It is safe for concurrent use.
type Listener interface {
	// Offer returns what a consumer needs in order to dial, to be sent as JSON.
	Offer() any
	// Accept answers a join without waiting for the consumer. The request is untrusted. The layout
	// of the consumer's ring has been checked, and its slots are as large as the source's.
	Accept(request json.RawMessage, ring gpuring.Layout) (s Sender, reply any, err error)
	// StopListening frees the address for another Listener. The Senders go on.
	StopListening()
	// Close is called after every Sender has been closed.
	Close() error
}

// A Conn is either end of a connection.
type Conn interface {
	// Send passes the peer a message of at most flow.MaxMessage bytes. Messages never wait behind
	// transfers, and have no order relative to them. Send does not block, keep the bytes or
	// allocate. It may drop the message while the peer is not reading, as each one is repeated.
	// Calls come after Start, from any goroutine, Message's too, and possibly during or after Close.
	Send(message []byte)
	// Deliver is Send for a message that is not repeated: it waits until the link has room. Unless the
	// connection breaks, such messages all arrive, in order. It must not be called from one of the events.
	Deliver(ctx context.Context, message []byte) error
	// Close is the fence: once it returns, the link touches no slot and makes no more calls to its
	// events. It must not be called from one of those, and returns promptly even if the peer is
	// frozen. It may be called more than once, and while any other method runs.
	Close() error
}

// Events are called from the link's goroutines, after Start. They do not block. Different methods
// may run at once, but no method runs twice at once.
type Events interface {
	// Message passes on what the peer sent. The bytes are valid only during the call.
	Message(message []byte)
	// Broken says, at most once, that the connection is of no more use. Close must still be called.
	Broken(error)
}

// A Transfer is one frame on its way.
type Transfer struct {
	Slot       int      // in the consumer's ring
	Data       gpu.Span // on the producer's side only: finished work, Descriptor.Length bytes, possibly none
	Descriptor flow.Descriptor
	// CopiedOut, if set, is called by a sender that stages, when it has copied the last byte from the GPU.
	CopiedOut func()
	// Landed is when a receiver that stages had the last byte in host memory, in nanoseconds since 1970.
	Landed int64
}

// A Sender is the producer's end of a connection.
type Sender interface {
	Conn
	// Establish does the producer's part of the probe, and returns when that is done.
	Establish(context.Context) error
	// Start is called once, after Establish.
	Start(SenderEvents)
	// Write starts transfers, in order. It may block until the link has room, or is closed. It does
	// not keep the slice, but may read each Data until Sent covers it. Calls come from one
	// goroutine, and only for granted slots. After an error the connection is of no more use.
	Write([]Transfer) error
}

// SenderEvents is what a Sender reports.
type SenderEvents interface {
	Events
	// Sent says that the link has finished reading the next n transfers. It may be called from
	// within Write.
	Sent(n int)
}

// A Receiver is the consumer's end of a connection.
type Receiver interface {
	Conn
	// Start is called once, before any Grant.
	Start(ReceiverEvents)
	// Grant appends slots to the log of those that the producer may write to. It does not block,
	// and it returns before the producer is told. Calls come from one goroutine at a time.
	Grant(slots []int) error
}

// ReceiverEvents is what a Receiver reports.
type ReceiverEvents interface {
	Events
	// Arrived reports the next transfers, in order. Each is whole, and visible to the host or GPU
	// that owns the ring. Slot comes from the link's own log of grants, never from the peer. The
	// slice is valid only during the call.
	Arrived([]Transfer)
}
