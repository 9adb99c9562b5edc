// Package link defines the interface through which a stream moves frames. The packages locallink, rdmalink and tcplink
// implement it. link.go holds the interface, path.go describes the path that a connection took, and the other files
// hold helpers for implementations.
//
// A connection carries frames from the producer to the consumer, and small messages in both directions. The consumer grants
// slots of its ring, and transfer n is written to the slot of grant n. Policies, credit and heartbeats belong to package flow.
//
// Set-up takes one or more round trips, over NATS or an existing connection. Each link defines its own JSON messages:
//
//	producer                                  consumer
//	Listener.Offer      --- offer --->        Kind.Dial
//	Listener.Accept     <-- request --          calls its Join
//	                    --- reply --->
//	Sender.Establish    <== probe ===>          returns a Receiver
//	Sender.Start        <-- ready ----        Receiver.Start
//
// # Adding a link
//
//  1. Add its name to path.go, and say in [Path.ZeroCopy] when it is zero-copy.
//  2. Write a package that exports a [Kind]. locallink is the shortest example, and package sock helps with sockets.
//  3. Run the conformance suite on it: see linktest.RunEverywhere.
//  4. Add the Kind to linkPreference in internal/stream/links.go, and its name to config.Link in internal/config/options.go.
//  5. For `penstock doctor --peer` to test it, add it in internal/cli/doctor, to peer.go and serve.go.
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

// SetupTimeout is how long a connection may stay half-open, from Accept until the consumer is ready.
// It is a variable so that tests can shorten it, before any stream starts.
var SetupTimeout = 10 * time.Second

// ProbeSize is the size of Ring.Probe.
const ProbeSize = 4096

// ErrNotZeroCopy is wrapped when RequireZeroCopy rules out every mode that a link has.
var ErrNotZeroCopy = errors.New("the path would not be zero-copy")

// ErrRejected is wrapped when the producer closed a connection during set-up. The producer does that when a consumer is too
// slow, so joining again may succeed.
var ErrRejected = errors.New("the producer did not take the connection")

// An Outage is an error from Dial that may pass by itself, as when a port is down. The consumer tries that link again later.
type Outage struct{ Err error }

func (e Outage) Error() string { return e.Err.Error() }
func (e Outage) Unwrap() error { return e.Err }

// A Kind is one implementation of the link interface.
type Kind struct {
	Name string
	// Listen creates the producer's side. Its error says why this machine cannot offer the link.
	Listen func(Source, Options) (Listener, error)
	// Dial connects to the producer, and tests the connection with a probe write. It may call join once for each mode that it
	// falls back to; each call abandons the previous one. Its error says why the link is unavailable, and how to fix that.
	// After an error the ring's slots are unchanged, and no peer can write to them.
	Dial func(ctx context.Context, offer json.RawMessage, join Join, ring Ring, o Options) (Receiver, Path, error)
	// Map is nil unless the link can lend: see lend.go. It maps the producer's ring read-only, with one call of join. The caller
	// may lower the ring's Layout.Slots, adds its SideData, and frees its Buffer.
	Map func(ctx context.Context, offer json.RawMessage, join Join, memory gpu.Memory, slotSize int) (Ring, error)
	// Unfenced is true if the producer can still write to granted slots after the Receiver has been closed.
	Unfenced bool
	// NoPlaintext is true if, with RequireEncrypted, no frame crosses a socket or a NIC in the clear. That option rules other links out.
	NoPlaintext bool
}

// Join sends a request, as JSON, to the producer's Listener.Accept, and decodes its reply. If Accept
// fails, Join fails with the same text.
type Join func(ctx context.Context, request, reply any) error

// Options are the user's settings for one end. Package config has already checked their ranges.
type Options struct {
	RequireZeroCopy bool
	// RequireEncrypted makes tcp use TLS even on loopback. The caller must rule out links that lack NoPlaintext.
	RequireEncrypted bool
	BusyPoll         bool

	Device       string // rdma: "NAME" or "NAME:PORT"; empty to choose
	GIDIndex     *int   // rdma: nil to choose
	TrafficClass *int   // rdma: nil for the default
	ServiceLevel int    // rdma
	PKey         int    // rdma: the InfiniBand partition; 0 to choose
	RDMAMode     string // rdma: Direct, or the only mode that a ring in GPU memory may use; empty to choose

	Listen, Advertise string // tcp: HOST:PORT to bind, and HOST[:PORT] to tell consumers if that differs
	NATSAddress       string // tcp: the IP address by which this host reaches NATS; empty if unknown
	Connections       int    // tcp: the number of data sockets; 0 to choose
	Plaintext         bool   // tcp: skip TLS, if the peer allows that too

	// The stream sets these three. They are no settings of the user's.
	Load      int64  // rdma, at the producer: the bytes a second that a connection is expected to carry
	AwaitPort bool   // rdma, at the producer: listen even during an Outage
	Rejoin    Rejoin // rdma, at the consumer

	// OnFallback is called with the reason and the fix for each mode or port that failed or was ruled out. It is never nil.
	OnFallback func(reason string)
	// OnRefusal, if set, is called for each socket that a Listener rejects.
	OnRefusal func(peer string, reason error)
	// Allocator, if set, provides the link's buffers, so that they count against the memory budget.
	Allocator func(gpu.Memory, int) (*gpu.Buffer, error)
}

// An AllocError is a failure of Options.Allocator. It says nothing about the mode that was being tried.
type AllocError struct{ error }

func (e AllocError) Unwrap() error { return e.error }

// Alloc allocates a buffer for the link's own use, such as staging.
func (o Options) Alloc(m gpu.Memory, n int) (*gpu.Buffer, error) {
	if o.Allocator == nil {
		return m.Alloc(n)
	}
	buffer, err := o.Allocator(m, n)
	if err != nil {
		return nil, AllocError{err}
	}
	return buffer, nil
}

// A Source is the producer's ring. Its buffer holds the data of every Transfer, and outlives the Listener.
type Source struct {
	Buffer   *gpu.Buffer
	Slots    int
	SlotSize int
	// SideDataSize is the most side data that a transfer has. A consumer's ring has the same.
	SideDataSize int
	// Shared places the slots in the buffer, if they may be lent. It is zero otherwise.
	Shared gpuring.Layout
}

// A Ring is the consumer's ring. It outlives the Receiver.
type Ring struct {
	Buffer *gpu.Buffer
	Layout gpuring.Layout
	// SideData has room for each slot's side data. No peer can write to it.
	SideData Arena
	// Sparse says that the buffer is from [gpu.Memory.Sparse], so a link should touch only the bytes of frames.
	Sparse bool
	// SourceSlots, unless it is 0, says that Buffer is the producer's ring, and has that many slots. There is then no Probe.
	SourceSlots int
}

// An Arena is host memory with the same room for each slot of a ring.
type Arena struct {
	size  int
	bytes []byte
}

// NewArena returns an arena with size bytes for each slot.
func NewArena(slots, size int) Arena { return Arena{size, make([]byte, slots*size)} }

// Size returns the room for each slot.
func (a *Arena) Size() int { return a.size }

// Slot returns the first n bytes of a slot's room.
func (a *Arena) Slot(i, n int) []byte { return a.bytes[i*a.size:][:n:a.size] }

// RingBytes returns the size of the buffer for a Ring: the slots, then the probe area.
func RingBytes(l gpuring.Layout) int { return ProbeOffset(l) + ProbeSize }

// ProbeOffset returns where the probe area lies in a Ring's buffer.
func ProbeOffset(l gpuring.Layout) int { return l.Slots * l.Stride }

// Slot returns the first n bytes of a slot.
func (r Ring) Slot(i, n int) gpu.Span {
	return r.Buffer.Span().Slice(i*r.Layout.Stride, i*r.Layout.Stride+n)
}

// Probe returns the area after the last slot, which receives the probe write.
func (r Ring) Probe() gpu.Span {
	return r.Buffer.Span().Slice(ProbeOffset(r.Layout), RingBytes(r.Layout))
}

// A Listener is the producer's side of one kind of link. It is safe for concurrent use.
type Listener interface {
	// Offer returns what a consumer needs in order to dial, to be sent as JSON. It is called for each consumer that asks, and
	// possibly after Close.
	Offer() any
	// Accept answers a join without waiting for the consumer. The request is untrusted. The caller has validated the layout of
	// the consumer's ring, and has checked that its slots are as large as the source's.
	Accept(request json.RawMessage, ring gpuring.Layout) (s Sender, reply any, err error)
	// StopListening frees the address for another Listener. Existing Senders keep working.
	StopListening()
	// Close is called after every Sender has been closed.
	Close() error
}

// A Reserver is a Listener that spreads its connections over several ports.
type Reserver interface {
	// Reserve is Offer for a consumer that is about to join.
	Reserve() any
}

// A Conn is either end of a connection.
type Conn interface {
	// Send sends a message of at most flow.MaxMessage bytes. Messages never wait behind transfers, and are not ordered relative
	// to them. Send does not block, allocate or keep the slice. It may drop the message while the peer is not reading, so use
	// it for messages that are repeated. Any goroutine may call it after Start, even from Events.Message, or during or after
	// Close.
	Send(message []byte)
	// Deliver is Send for a message that must not be dropped: it waits until the link has room. Such messages all arrive in
	// order, unless the connection breaks. It must not be called from a method of Events.
	Deliver(ctx context.Context, message []byte) error
	// Close is a fence: once it returns, the link touches no slot and calls no method of Events. It must not be called from
	// such a method. It returns promptly even if the peer is frozen. It may be called repeatedly, and during any other method.
	Close() error
}

// Events are callbacks that a link makes from its own goroutines, after Start. They must not block. Different methods may run
// concurrently, but calls of one method never overlap.
type Events interface {
	// Message reports a message from the peer. The bytes are valid only during the call.
	Message(message []byte)
	// Broken reports, at most once, that the connection has failed. Close must still be called.
	Broken(error)
}

// A Transfer is one frame in transit.
type Transfer struct {
	Slot int      // in the consumer's ring
	Data gpu.Span // producer only: the Descriptor.Length bytes to send, possibly none
	// Ready is the GPU work that writes Data. It has finished, unless an EagerSender has agreed to take the transfer sooner.
	Ready      gpu.Event
	Descriptor flow.Descriptor
	// SideData holds Descriptor.SideDataLength bytes, which mean nothing to a link. At the consumer they are in Ring.SideData,
	// and stay there until the slot is granted again, even if the connection closes.
	SideData []byte
	// CopiedOut, if set, is called when a staged sender has copied the frame's last byte out of the GPU.
	CopiedOut func()
	// Landed is when a staged receiver had the frame's last byte in host memory, in Unix nanoseconds.
	Landed int64
}

// A Sender is the producer's end of a connection.
type Sender interface {
	Conn
	// Establish does the producer's part of the probe, and returns when that is done.
	Establish(context.Context) error
	// Start is called once, after Establish.
	Start(SenderEvents)
	// Write starts transfers, in order. It may block until the link has room, or is closed. It does not keep the slice, but may
	// read each transfer's Data and SideData until Sent reports it. Calls never overlap, and are only for granted slots. An
	// error ends the connection.
	Write([]Transfer) error
}

// An EagerSender can start some transfers on the goroutine that made the frame, and before the GPU has finished it.
type EagerSender interface {
	// Eager reports whether a Write of one transfer of n bytes would be quick and not block, once Sent has reported all earlier
	// ones. With unfinished, that transfer's Ready need not have happened. The link then calls Descriptor.Finished when it does,
	// and breaks without delivering the frame if it fails. Any goroutine may call Eager, after Start.
	Eager(n int, unfinished bool) bool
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
	// Grant appends slots to the log of slots that the producer may write to. It does not block. The caller tells the producer
	// after Grant has returned. Calls never overlap.
	Grant(slots []int) error
}

// A PortChecker is a Receiver that can tell that it will never hear from its producer again, long before its retries run out.
type PortChecker interface {
	// CheckPorts returns an error if a port of the connection is down. The offer is the producer's newest, or nil if unknown.
	CheckPorts(offer json.RawMessage) error
}

// ReceiverEvents is what a Receiver reports.
type ReceiverEvents interface {
	Events
	// Arrived reports the next transfers, in order. Each is complete, and visible to the host or GPU that owns the ring. Slot
	// comes from the link's own log of grants, never from the peer. The slice is valid only during the call.
	Arrived([]Transfer)
}
