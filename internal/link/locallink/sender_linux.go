package locallink

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// postEvery is how many bytes are copied between posts, so that the first frame of a batch does not wait for the last.
const postEvery = 128 << 10

// gpuPostEvery is the same for a GPU, which copies that much in about the time that the host takes to enqueue and post it.
const gpuPostEvery = 16 << 20

type sender struct {
	*sock.Conn
	from    gpu.Memory
	request request
	ring    link.Ring // the consumer's, mapped here
	queue   sharedQueue
	events  link.SenderEvents
	mail    mailReader

	sideDataSize int

	copier  link.Copier // its stream is nil between two rings in host memory
	spare   *gpu.Stream // alternates with the copier's stream, so that a copy starts while the previous one ends
	pool    workerPool  // does the copies if the copier has no stream
	copying chan batch
	early   earlyCopier
	written uint64        // transfers whose copies Write has started
	posted  atomic.Uint64 // transfers announced to the consumer
	bell    *bell
}

// A batch says that the first upTo transfers are in their slots once the event has happened.
type batch struct {
	upTo   uint64
	copied gpu.Event
	ready  gpu.Event // the work that was still writing the last of them, if that was copied early
}

func (s *sender) Establish(ctx context.Context) error {
	return s.Conn.Establish(ctx, func() error { return s.prepare(ctx) })
}

// mapQueue maps the consumer's shared queue. It returns the other file that the consumer passes, which the caller must close.
func (s *sender) mapQueue(ctx context.Context) (*os.File, error) {
	files, err := receiveFiles(ctx, s.Conn, 2)
	if err != nil {
		return nil, err
	}
	defer files[1].Close()
	data, err := hostmem.Import(files[1], queueSize(s.ring.Layout, s.sideDataSize))
	if err != nil {
		files[0].Close()
		return nil, fmt.Errorf("map the consumer's shared queue: %w", err)
	}
	s.Defer(func() { _ = hostmem.Unmap(data) })
	s.queue, s.bell = newSharedQueue(data, s.ring.Layout), newBell(s.Conn)
	return files[0], nil
}

// prepare maps the consumer's ring and shared queue, and makes the probe write.
func (s *sender) prepare(ctx context.Context) error {
	ring, err := s.mapQueue(ctx)
	if err != nil {
		return err
	}
	defer ring.Close()
	memory, err := s.targetMemory()
	if err != nil {
		return err
	}
	if s.ring.Buffer, err = memory.Import(ring, link.RingBytes(s.ring.Layout)); err != nil {
		return err
	}
	s.Defer(func() { _ = s.ring.Buffer.Free() })
	if device := memory.Device(); device != nil {
		for range 2 {
			stream, err := device.SharedStream()
			if err != nil {
				return err
			}
			s.Defer(func() { _ = stream.Close() }) // waits for the copies
			s.copier.Stream, s.spare = stream, s.copier.Stream
		}
		s.copying = make(chan batch, s.ring.Layout.Slots)
		if err := s.prepareEarlyCopies(); err != nil {
			return err
		}
	} else {
		s.pool.init(s.ring.Layout.SlotSize)
	}
	return gpu.Copy(s.ring.Probe(), gpu.WrapBytes([]byte(s.request.Nonce)).Span())
}

// targetMemory returns the kind of memory to map the consumer's ring as.
func (s *sender) targetMemory() (gpu.Memory, error) {
	switch {
	case s.from.OnDevice() && s.request.GPU == "":
		return s.from.Device().Pinned(), nil
	case s.from.OnDevice():
		return s.from, nil // mapping fails if this GPU has no peer access to the consumer's
	case s.request.GPU == "" && s.request.Sparse:
		return gpu.Host.Sparse(), nil
	case s.request.GPU == "":
		return gpu.Host, nil
	}
	device, err := gpu.OpenUUID(s.request.GPU)
	if err != nil {
		return gpu.Host, fmt.Errorf("open the consumer's GPU: %w", err)
	}
	return device.Memory(), nil
}

func (s *sender) Start(events link.SenderEvents) {
	s.events = events
	s.Conn.Start(events)
	if s.copying != nil {
		sock.Consume(s.Conn, s.copying, s.postWhenCopied)
	}
}

func (s *sender) Write(transfers []link.Transfer) error {
	if !s.Enter() {
		return net.ErrClosed
	}
	defer s.Exit()
	if s.canCopyEarly(transfers) {
		return s.copyEarly(&transfers[0])
	}
	limit, bytes, first := postEvery, 0, 0
	if s.copier.Stream != nil {
		limit = gpuPostEvery
	} else if workers := s.pool.workers; workers > 0 {
		limit = (workers + 1) * 2 * bytesPerWorker
	}
	for i := range transfers {
		t := &transfers[i]
		if slot := s.ring.Slot(t.Slot, t.Data.Len()); s.copier.Stream != nil {
			s.copier.Add(slot, t.Data)
		} else {
			s.writeRecord(t)
			s.pool.add(slot.Bytes(), t.Data.Bytes())
		}
		bytes += t.Data.Len() + len(t.SideData)
		if bytes >= limit || i == len(transfers)-1 {
			if err := s.finish(transfers[first : i+1]); err != nil {
				return err
			}
			bytes, first = 0, i+1
		}
	}
	return nil
}

func (s *sender) writeRecord(t *link.Transfer) {
	record := s.queue.record(s.written)
	t.EncodeRecord(record)
	if stamp := stampOf(record); stamp.Load() != 0 {
		stamp.Store(0)
	}
	s.written++
}

// finish posts a batch: at once for host copies, and when the copies are done for GPU copies.
func (s *sender) finish(transfers []link.Transfer) error {
	if s.copier.Stream == nil {
		s.pool.flush()
		s.post(s.written)
		return nil
	}
	copied, err := s.copier.Flush()
	if err != nil {
		return err
	}
	for i := range transfers { // while the GPU copies
		s.writeRecord(&transfers[i])
	}
	s.copier.Stream, s.spare = s.spare, s.copier.Stream
	select {
	case s.copying <- batch{upTo: s.written, copied: copied}:
		return nil
	case <-s.Context().Done():
		return net.ErrClosed
	}
}

func (s *sender) postWhenCopied(b batch) error {
	if b.ready != (gpu.Event{}) {
		if err := b.ready.Wait(s.Context()); err != nil {
			return err
		}
		s.queue.noteFinished(b.upTo - 1)
	}
	if err := b.copied.Wait(s.Context()); err != nil {
		return err
	}
	s.post(b.upTo)
	return nil
}

func (s *sender) post(upTo uint64) {
	atomic.StoreUint64(s.queue.posted, upTo)
	if atomic.LoadUint64(s.queue.sleeping) != 0 && atomic.SwapUint64(s.queue.sleeping, 0) != 0 {
		s.bell.ring()
	}
	s.events.Sent(int(upTo - s.posted.Swap(upTo)))
}
