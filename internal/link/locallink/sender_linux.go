package locallink

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// postEvery is how many bytes are copied before the frames so far are announced, so that the first
// of a batch does not wait for the last.
const postEvery = 128 << 10

type sender struct {
	*sock.Conn
	from    gpu.Memory
	request request
	ring    link.Ring // the consumer's, mapped here
	board   board
	events  link.SenderEvents

	copier  link.Copier // its stream is nil between two rings in host memory
	other   *gpu.Stream // takes turns with the copier's, so that one copy starts while the last ends
	crew    crew        // copies in its place
	copying chan batch
	written uint64 // by Write
	posted  uint64
	bell    [1]byte
}

// A batch is the transfers up to a count, which are in their slots after an event.
type batch struct {
	upTo   uint64
	copied gpu.Event
}

func (s *sender) Establish(ctx context.Context) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	if err := s.Await(ctx); err != nil {
		return err
	}
	return s.Answer(ctx, s.prepare(ctx))
}

// prepare maps what the consumer shares, and makes the probe write.
func (s *sender) prepare(ctx context.Context) error {
	files, err := receiveFiles(ctx, s.Sockets[1].(*net.UnixConn))
	for _, f := range files {
		defer f.Close()
	}
	if err != nil {
		return err
	}
	data, err := hostmem.Import(files[1], boardSize(s.ring.Layout))
	if err != nil {
		return fmt.Errorf("map the consumer's board: %w", err)
	}
	s.Defer(func() { _ = hostmem.Unmap(data) })
	s.board = newBoard(data)

	memory, err := s.target()
	if err != nil {
		return err
	}
	if s.ring.Buffer, err = memory.Import(files[0], link.RingBytes(s.ring.Layout)); err != nil {
		return err
	}
	s.Defer(func() { _ = s.ring.Buffer.Free() })
	if device := memory.Device(); device != nil {
		for range 2 {
			stream, err := device.NewStream()
			if err != nil {
				return err
			}
			s.Defer(func() { _ = stream.Close() }) // waits for the copies
			s.copier.Stream, s.other = stream, s.copier.Stream
		}
		s.copying = make(chan batch, s.ring.Layout.Slots)
	} else {
		s.crew.start(s.ring.Layout.SlotSize)
		s.Defer(s.crew.stop)
	}
	return gpu.Copy(s.ring.Probe(), gpu.WrapBytes([]byte(s.request.Nonce)).Span())
}

// target returns the kind of memory as which the consumer's ring is mapped here.
func (s *sender) target() (gpu.Memory, error) {
	switch {
	case s.from.OnDevice() && s.request.GPU == "":
		return s.from.Device().Pinned(), nil
	case s.from.OnDevice():
		return s.from, nil // mapped for this GPU, which fails if it is not a peer of the consumer's
	case s.request.GPU == "":
		return gpu.Host, nil
	}
	device, err := gpu.OpenUUID(s.request.GPU)
	if err != nil {
		return gpu.Host, fmt.Errorf("open the consumer's GPU: %w", err)
	}
	return device.Memory(), nil
}

func receiveFiles(ctx context.Context, socket *net.UnixConn) (files []*os.File, err error) {
	control, n := make([]byte, unix.CmsgSpace(2*4)), 0
	err = sock.During(ctx, socket, func() (err error) {
		_, n, _, _, err = socket.ReadMsgUnix(make([]byte, 1), control)
		return err
	})
	messages, _ := unix.ParseSocketControlMessage(control[:max(n, 0)]) // counted below
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "shared"))
		}
	}
	if err == nil && len(files) != 2 {
		err = errors.New("the consumer did not pass its ring and board")
	}
	return files, err
}

func (s *sender) Start(events link.SenderEvents) {
	s.events = events
	s.Conn.Start(events)
	if s.copying != nil {
		s.Go(s.postCopies)
	}
}

func (s *sender) Write(transfers []link.Transfer) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	limit, bytes := postEvery, 0
	if s.copier.Stream != nil {
		limit *= 512 // a GPU copies that much in about the time that it takes to wake the consumer
	} else if helpers := cap(s.crew.call); helpers > 0 {
		limit = (helpers + 1) * 2 * shareFrom
	}
	for i := range transfers {
		t := &transfers[i]
		t.Descriptor.Encode(s.board.descriptor(s.written))
		if slot := s.ring.Slot(t.Slot, t.Data.Len()); s.copier.Stream != nil {
			s.copier.Add(slot, t.Data)
		} else {
			s.crew.add(slot.Bytes(), t.Data.Bytes())
		}
		s.written++
		if bytes += t.Data.Len(); bytes >= limit || i == len(transfers)-1 {
			if err := s.finish(); err != nil {
				return err
			}
			bytes = 0
		}
	}
	return nil
}

// finish has the transfers written so far posted, now or when their copies are done.
func (s *sender) finish() error {
	if s.copier.Stream == nil {
		s.crew.flush()
		return s.post(s.written)
	}
	copied, err := s.copier.Flush()
	if err != nil {
		return err
	}
	s.copier.Stream, s.other = s.other, s.copier.Stream
	select {
	case s.copying <- batch{s.written, copied}:
		return nil
	case <-s.Context().Done():
		return net.ErrClosed
	}
}

func (s *sender) postCopies() error {
	for {
		select {
		case b := <-s.copying:
			if err := b.copied.Wait(s.Context()); err != nil {
				return err
			}
			if err := s.post(b.upTo); err != nil {
				return err
			}
		case <-s.Context().Done():
			return nil
		}
	}
}

func (s *sender) post(upTo uint64) error {
	atomic.StoreUint64(s.board.posted, upTo)
	var err error
	if atomic.LoadUint64(s.board.sleeping) != 0 && atomic.SwapUint64(s.board.sleeping, 0) != 0 {
		_, err = s.Sockets[1].Write(s.bell[:])
	}
	s.events.Sent(int(upTo - s.posted))
	s.posted = upTo
	return err
}
