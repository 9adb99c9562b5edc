package locallink

import (
	"fmt"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
)

// The mailbox is a triple buffer. Each end has one buffer to itself, and swaps it for the third, which the mailbox's word names.
// So neither end ever waits for the other, or sees half a message. The request for a wake-up is in the same word, so the swap
// that posts a message also finds the request, and none is lost.
const (
	mailBuffers = 3

	// The fields of the word.
	mailBuffer      = 0xff   // the buffer that neither end has
	mailUnread      = 1 << 8 // it holds a message that has not been collected
	mailWake        = 1 << 9 // the producer is asleep, and waits for the next message
	mailLengthShift = 16
)

// mailBufferOf returns the buffer that a word names. In new memory, the word names the first, the consumer has the second
// and the producer has the third.
func mailBufferOf(word uint64) uint64 { return word & mailBuffer % mailBuffers }

// Post implements link.Poster.
func (r *receiver) Post(message []byte) {
	n := copy(r.queue.buffers[r.mailBuffer][:], message)
	old := atomic.SwapUint64(r.queue.mailbox, r.mailBuffer|mailUnread|uint64(n)<<mailLengthShift)
	r.mailBuffer = mailBufferOf(old)
	if r.Gathering() {
		r.putOffWakeup(old)
	} else if old&mailWake != 0 {
		r.bell.ring()
	}
}

// Awaited implements link.Poster.
func (r *receiver) Awaited() bool { return atomic.LoadUint64(r.queue.mailbox)&mailWake != 0 }

// A mailReader is the producer's state for a mailbox.
type mailReader struct {
	options link.Options
	awake   atomic.Bool // watchMail will call its function again before it sleeps, so nobody need wake it
	// requested says that a wake-up has been asked for since watchMail last woke. Collecting a message renews the request, as
	// the consumer then makes no wake-up for that message: see putOffWakeup.
	requested atomic.Bool
	lenders   *atomic.Int32 // the ring's, if this connection is one of them

	// Only for Collect.
	buffer  uint64
	message []byte
}

// Collect implements link.Mailbox.
func (s *sender) Collect(wake bool) ([]byte, error) {
	m, request := &s.mail, uint64(0)
	if m.requested.Load() {
		request = mailWake
	} else if wake && !m.awake.Load() {
		request = mailWake
		m.requested.Store(true)
	}
	word := atomic.LoadUint64(s.queue.mailbox)
	if word&mailUnread == 0 && word&request != request {
		word = atomic.OrUint64(s.queue.mailbox, request)
	}
	if word&mailUnread == 0 {
		return nil, nil
	}
	word = atomic.SwapUint64(s.queue.mailbox, m.buffer|request)
	m.buffer = mailBufferOf(word)
	n := word >> mailLengthShift
	if n == 0 || n > flow.MaxMessage {
		return nil, fmt.Errorf("%w: its mailbox has a message of %d bytes, not of 1 to %d", flow.ErrProtocol, n, flow.MaxMessage)
	}
	m.message = append(m.message[:0], s.queue.buffers[m.buffer][:n]...)
	return m.message, nil
}

// OnMail implements link.Mailbox.
func (s *sender) OnMail(f func()) {
	s.Go(func() error {
		s.watchMail(f)
		return nil // the reader of the first socket reports a failure, after it has read the peer's last messages
	})
}

// maySpin reports whether watchMail may poll. The mailboxes of several lenders are polled by the one goroutine that writes
// to them all.
func (s *sender) maySpin() bool {
	return !s.CanGather() && (s.mail.lenders == nil || s.mail.lenders.Load() < 2)
}

func (s *sender) watchMail(collect func()) {
	spinner, wakeups := newSpinner(s.Conn, s.mail.options), make([]byte, 64)
	for {
		s.mail.requested.Store(false)
		if s.maySpin() && spinner.worthwhile(s.queue.count()) {
			s.mail.awake.Store(true)
			for more := true; more && s.maySpin() && s.Context().Err() == nil; {
				collect()
				word := atomic.LoadUint64(s.queue.mailbox)
				more = word&mailUnread != 0 || spinner.spin(s.queue.mailbox, word, s.queue.count())
			}
			s.mail.awake.Store(false)
		}
		collect()
		if _, err := s.Sockets[1].Read(wakeups); err != nil {
			return
		}
	}
}
