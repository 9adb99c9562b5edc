package locallink

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// This file lends the producer's ring. The consumer joins twice: first only to get the ring's file, because its stages must open
// with the mapping, which may take longer than a join can wait; and then for the frames.

// The values of request.Ring.
const (
	mapRing    = "map"
	borrowRing = "borrow"
)

func (l *listener) acceptBorrower(r request, layout gpuring.Layout) (link.Sender, any, error) {
	source := l.source.Shared
	if source.Slots == 0 || r.GPU != gpuOf(l.source.Buffer.Memory()) {
		return nil, nil, errors.New("the producer's ring cannot be mapped in that memory")
	}
	conn, err := l.Expect(2, r.TokenHash)
	if err != nil {
		return nil, nil, err
	}
	answer := reply{Memory: link.Mode(l.source.Buffer.Memory(), link.IPC), Slots: source.Slots, Stride: source.Stride}
	if r.Ring == mapRing {
		return &fileSender{conn, l.source.Buffer}, answer, nil
	}
	s := l.newSender(conn, r, layout)
	s.mail.lenders = l.lenders
	return &lender{sender: s, stride: source.Stride}, answer, nil
}

func gpuOf(m gpu.Memory) string {
	if m.OnDevice() {
		return m.Device().Info().UUID
	}
	return ""
}

// A fileSender is the producer's end of the first join. It carries no frames.
type fileSender struct {
	*sock.Conn
	ring *gpu.Buffer
}

func (s *fileSender) Establish(ctx context.Context) error {
	return s.Conn.Establish(ctx, func() error { return sendFiles(s.Conn, s.ring.File()) })
}

func (s *fileSender) Start(events link.SenderEvents) { s.Conn.Start(events) }

func (s *fileSender) Write([]link.Transfer) error {
	return errors.New("the connection is only for mapping the ring")
}

// mapSource implements link.Kind.Map.
func mapSource(ctx context.Context, text json.RawMessage, join link.Join, memory gpu.Memory, slotSize int) (ring link.Ring, err error) {
	offered, err := decodeOffer(text)
	if err != nil {
		return ring, err
	}
	token, r := sock.NewToken(), reply{}
	if err := join(ctx, request{GPU: gpuOf(memory), TokenHash: token.Hash(), Ring: mapRing}, &r); err != nil {
		return ring, err
	}
	layout, err := gpuring.NewLayout(max(r.Slots, 1), slotSize)
	if err != nil || r.Slots < 1 || r.Stride < slotSize || r.Stride > 2*gpuring.MaxSlotSize {
		return ring, fmt.Errorf("the producer's ring of %d slots at a stride of %d does not suit frames of %d bytes", r.Slots, r.Stride, slotSize)
	}
	layout.Stride = r.Stride
	conn, err := connect(ctx, offered, token)
	if err != nil {
		return ring, err
	}
	defer conn.Close()
	if err := conn.AwaitEstablished(ctx); err != nil {
		return ring, err
	}
	files, err := receiveFiles(ctx, conn, 1)
	if err != nil {
		return ring, err
	}
	defer files[0].Close()
	buffer, err := memory.ImportReadOnly(files[0], layout.Bytes())
	if err != nil {
		return ring, err
	}
	return link.Ring{Buffer: buffer, Layout: layout, SourceSlots: layout.Slots}, nil
}

// newLifeline returns the reading end of a pipe, whose other end closes when the ring is unmapped or this process dies.
func newLifeline(ring *gpu.Buffer) (*os.File, error) {
	theirs, ours, err := os.Pipe()
	if err == nil {
		ring.OnFree(func() { ours.Close() })
	}
	return theirs, err
}

// maxEagerWait is how long a busy-polling producer waits for a frame's kernel on the goroutine that made the frame. It is about
// what waking another goroutine takes.
const maxEagerWait = 50 * time.Microsecond

// A lender is a sender that copies nothing.
type lender struct {
	*sender
	stride   int
	lifeline *os.File // nil until the consumer has passed it
}

func (l *lender) Establish(ctx context.Context) error {
	return l.Conn.Establish(ctx, func() (err error) {
		if l.lifeline, err = l.mapQueue(ctx); err != nil {
			return err
		}
		if l.from.OnDevice() && l.mail.options.BusyPoll {
			l.copying = make(chan batch, l.ring.Layout.Slots)
		}
		lenders := l.mail.lenders
		lenders.Add(1)
		l.Defer(func() { lenders.Add(-1) })
		return nil
	})
}

// Eager implements link.EagerSender. An unfinished frame is waited for by spinning, so it needs Options.BusyPoll.
func (l *lender) Eager(_ int, unfinished bool) bool { return !unfinished || l.copying != nil }

func (l *lender) Write(transfers []link.Transfer) error {
	if !l.Enter() {
		return net.ErrClosed
	}
	defer l.Exit()
	now := l.posted.Load() == l.written // or else it must follow a frame that is still awaited
	for i := range transfers {
		t := &transfers[i]
		t.Descriptor.SourceSlot = uint16(t.Data.Offset() / l.stride)
		l.writeRecord(t)
	}
	b := batch{upTo: l.written}
	if len(transfers) == 1 && l.copying != nil && transfers[0].Ready != (gpu.Event{}) {
		b.ready = transfers[0].Ready
		l.queue.stamp(b.upTo - 1).Store(unfinished)
		now = now && endsSoon(b.ready)
	}
	if now {
		return l.postWhenCopied(b)
	}
	select {
	case l.copying <- b:
		return nil
	case <-l.Context().Done():
		return net.ErrClosed
	}
}

func endsSoon(work gpu.Event) bool {
	for start := time.Now(); !work.Done(); {
		if time.Since(start) > maxEagerWait {
			return false
		}
	}
	return true
}

// Mapped implements link.Lender. Any doubt counts as yes.
func (l *lender) Mapped() bool {
	if l.lifeline == nil {
		return true
	}
	pipe := []unix.PollFd{{Fd: int32(l.lifeline.Fd())}}
	_, err := unix.Poll(pipe, 0)
	return err != nil || pipe[0].Revents&unix.POLLHUP == 0
}

// Forget implements link.Lender.
func (l *lender) Forget() {
	if l.lifeline != nil {
		l.lifeline.Close()
	}
}
