package rdmalink

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/fifo"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

const (
	sendDepth = 512
	// A batch of writes shares one doorbell and one completion. Its source slots stay busy until that completion, so its size
	// is limited.
	batchWrites = 64
	batchBytes  = 256 << 10
	// maxPiece keeps a batch within the send queue, however finely the port splits a write.
	maxPiece = 16 << 20

	// A staging buffer is divided into cells of up to stagingPiece bytes, so that copies overlap with writes.
	stagingPiece = 512 << 10
	stagingBytes = 16 * stagingPiece
	stagingCells = 128

	// A record of up to maxCopied bytes is copied into the send queue. A longer one is sent from a registered buffer, which
	// holds as many records as fit in longRecordBytes, and at least two.
	maxCopied       = 256
	longRecordBytes = 4 << 20
)

type sender struct {
	*conn
	source       link.Source
	registration *registration
	unregister   func() error            // gives the registration back
	claim        func() (release func()) // counts the sender as load on its port
	peer         request
	layout       gpuring.Layout // of the consumer's ring
	handler      link.SenderEvents

	staging         *stagingBuffer // nil unless staged
	cellSize, cells int

	recordSize  int
	longRecords *rdma.Region // nil if no record can be long
	longCount   uint32       // how many it holds: a power of two, so that frame numbers may wrap

	completed              link.Wakeup // a batch has completed
	cellsFreed, framesSent atomic.Uint32

	// writing guards the fields below. Write holds it, and Close takes it to wait for Write.
	writing    sync.Mutex
	copying    fifo.Queue[piece]
	cellsTaken uint32
	nextCell   int
	batch      []rdma.Write
	records    [batchWrites][maxCopied]byte // by place in the batch
	bytes      int                          // in the batch
	queued     progress                     // the totals up to the end of the batch

	closeOnce sync.Once
	closeErr  error
}

// progress counts whole frames and staging cells. A batch's id encodes it, so each completion says how far the NIC has got.
type progress struct{ frames, cells uint32 }

// A piece is a part of a frame that goes in one write.
type piece struct {
	transfer *link.Transfer
	lo, hi   int       // within the frame
	from     int       // the offset in the source ring, or in the staging buffer
	copied   gpu.Event // if staged
}

func (s *sender) open(n *nic, gid rdma.GID, o link.Options) (err error) {
	domain, longest := n.domain, flow.DescriptorSize+s.source.SideDataSize
	s.recordSize = link.RecordSize(s.source.SideDataSize)
	s.conn, err = newConn(domain, gid, o, rdma.ConnConfig{SendDepth: sendDepth, RecvDepth: 1, MaxCopy: min(longest, maxCopied)})
	if err == nil && longest > maxCopied {
		for s.longCount = 2; int(s.longCount) < min(s.layout.Slots, sendDepth/2) && 2*int(s.longCount)*s.recordSize <= longRecordBytes; {
			s.longCount *= 2
		}
		s.longRecords, err = domain.Alloc(int(s.longCount)*s.recordSize, rdma.Source)
	}
	if err == nil && s.registration.mode == link.Staged {
		s.cellSize = min(size.RoundUp(s.source.SlotSize, 256), stagingPiece)
		s.cells = min(stagingBytes/s.cellSize, stagingCells)
		s.staging, err = newStagingBuffer(domain, o, s.source.Buffer.Memory().Device(), s.cells*s.cellSize, rdma.Source)
	}
	if err != nil {
		return err
	}
	s.batch = make([]rdma.Write, 0, batchWrites)
	return s.connect(context.Background(), n.port, s.peer.endpoints, s.retire)
}

// Establish implements link.Sender. It writes the probe twice. The first write goes to the consumer's host memory, and so tests
// only the producer's mode. The second goes to the consumer's ring.
func (s *sender) Establish(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, link.SetupTimeout)
	defer cancel()
	if _, err := s.await(ctx, packetHello, "the consumer's hello"); err != nil {
		return err
	}
	writes := []rdma.Write{
		{From: s.registration.probe, Len: link.ProbeSize, To: s.peer.Records},
		{From: s.registration.probe, Len: link.ProbeSize, To: s.peer.Ring, At: link.ProbeOffset(s.layout), Notify: true},
	}
	for i, w := range writes {
		err := s.data.Write(0, w)
		if err == nil {
			_, err = s.data.Wait(ctx, make([]rdma.Completion, 1))
		}
		if err == nil {
			continue
		}
		if status, ok := errors.AsType[rdma.Status](err); ok {
			// The caller will close the connection, so wait until the result has reached the consumer.
			s.send(packetProbed, []byte{byte(i), byte(status)})
			_ = s.delivered.Wait(ctx, s.alive) // the probe's error is the one to return
		}
		return fmt.Errorf("the probe write failed: %w", err)
	}
	s.send(packetProbed, []byte{byte(len(writes)), 0})
	return nil
}

// Start implements link.Sender.
func (s *sender) Start(events link.SenderEvents) {
	s.handler = events
	context.AfterFunc(s.alive, s.claim())
	s.start(events)
}

// retire reads completions, reports the frames that have been sent, and wakes a Write that waits for room.
func (s *sender) retire() error {
	done := make([]rdma.Completion, 64)
	var frames uint32
	for {
		n, err := s.data.Wait(s.alive, done)
		if err != nil {
			return err
		}
		id := done[n-1].ID // no receive is ever posted on this pair
		now := progress{uint32(id), uint32(id >> 32)}
		s.cellsFreed.Store(now.cells)
		s.framesSent.Store(now.frames)
		s.completed.Signal()
		if now.frames != frames {
			s.handler.Sent(int(now.frames - frames))
			frames = now.frames
		}
	}
}

// Write implements link.Sender.
func (s *sender) Write(transfers []link.Transfer) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.alive.Err() == nil {
		err := s.write(transfers)
		if err == nil {
			return nil
		}
		s.fail(err)
	}
	return context.Cause(s.alive)
}

func (s *sender) write(transfers []link.Transfer) error {
	for i := range transfers {
		t := &transfers[i]
		length := t.Data.Len()
		if t.Slot < 0 || t.Slot >= s.layout.Slots || length > s.layout.SlotSize || len(t.SideData) > s.source.SideDataSize ||
			length > 0 && t.Data.Buffer() != s.source.Buffer {
			return fmt.Errorf("a frame of %d bytes for slot %d is not from the source, or does not fit the consumer's ring", length, t.Slot)
		}
		for lo := 0; ; {
			p := piece{transfer: t, lo: lo, hi: min(length, lo+maxPiece), from: t.Data.Offset() + lo}
			if chunk := s.peer.Chunk; chunk > 0 {
				p.hi = min(p.hi, (lo/chunk+1)*chunk)
			}
			var err error
			if s.staging != nil {
				p.hi = min(p.hi, lo+s.cellSize)
				err = s.copyOut(p)
			} else {
				err = s.queue(p, s.registration.ring)
			}
			if err != nil {
				return err
			}
			if lo = p.hi; lo == length {
				break
			}
		}
	}
	for s.copying.Len() > 0 {
		if err := s.queueCopied(); err != nil {
			return err
		}
	}
	return s.post()
}

// copyOut starts copying a piece from the GPU into a free staging cell. The NIC sends earlier pieces meanwhile.
func (s *sender) copyOut(p piece) error {
	for s.cellsTaken-s.cellsFreed.Load() == uint32(s.cells) {
		var err error
		if s.copying.Len() > 0 {
			err = s.queueCopied()
		} else {
			err = s.postOrWait()
		}
		if err != nil {
			return err
		}
	}
	p.from = s.nextCell * s.cellSize
	s.nextCell = (s.nextCell + 1) % s.cells
	s.cellsTaken++
	err := s.staging.stream.Copy(s.staging.buffer.Span().Slice(p.from, p.from+s.cellSize), p.transfer.Data.Slice(p.lo, p.hi))
	p.copied = s.staging.stream.Record()
	s.copying.Push(p)
	return err
}

// queueCopied waits for the oldest copy, and queues its piece.
func (s *sender) queueCopied() error {
	p := s.copying.Pop()
	if err := p.copied.Wait(s.alive); err != nil {
		return err
	}
	if t := p.transfer; t.CopiedOut != nil && p.hi == t.Data.Len() {
		t.CopiedOut()
	}
	s.queued.cells++
	return s.queue(p, s.staging.region)
}

// queue adds a piece to the batch. The first piece of a frame is preceded by the frame's record.
func (s *sender) queue(p piece, from *rdma.Region) error {
	t := p.transfer
	if p.lo == 0 {
		if err := s.queueRecord(t); err != nil {
			return err
		}
	}
	last := p.hi == t.Data.Len()
	w := rdma.Write{
		To: s.peer.Ring, At: t.Slot*s.layout.Stride + p.lo,
		Notify: last || s.peer.Chunk > 0 && p.hi%s.peer.Chunk == 0, Imm: uint32(t.Descriptor.Sequence),
	}
	if p.hi > p.lo {
		w.From, w.Offset, w.Len = from, p.from, p.hi-p.lo
	}
	s.batch = append(s.batch, w)
	if last {
		s.queued.frames++
	}
	s.bytes += w.Len
	if s.bytes >= batchBytes || len(s.batch)+2 > batchWrites {
		return s.post()
	}
	return nil
}

// queueRecord adds the write of a frame's descriptor and side data to the batch. All earlier frames have been queued.
func (s *sender) queueRecord(t *link.Transfer) error {
	w := rdma.Write{To: s.peer.Records, At: t.Slot * s.recordSize}
	if flow.DescriptorSize+len(t.SideData) <= maxCopied {
		record := s.records[len(s.batch)][:]
		w.Data = record[:t.EncodeRecord(record)]
	} else {
		for s.queued.frames-s.framesSent.Load() >= s.longCount { // the NIC may still be reading an earlier record from this place
			if err := s.postOrWait(); err != nil {
				return err
			}
		}
		w.From, w.Offset = s.longRecords, int(s.queued.frames%s.longCount)*s.recordSize
		w.Len = t.EncodeRecord(s.longRecords.Bytes()[w.Offset:])
	}
	s.batch, s.bytes = append(s.batch, w), s.bytes+w.Len
	return nil
}

// post posts the batch, if there is one, waiting for room in the send queue.
func (s *sender) post() error {
	for len(s.batch) > 0 {
		err := s.data.Write(uint64(s.queued.frames)|uint64(s.queued.cells)<<32, s.batch...)
		if err == nil {
			s.batch, s.bytes = s.batch[:0], 0
		} else if errors.Is(err, rdma.ErrFull) {
			err = s.awaitRoom()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// postOrWait posts the batch or, if there is none, waits for a completion. It never does both, because post may take the
// wake-up that the caller is waiting for.
func (s *sender) postOrWait() error {
	if len(s.batch) > 0 {
		return s.post()
	}
	return s.awaitRoom()
}

func (s *sender) awaitRoom() error { return s.completed.Wait(context.Background(), s.alive) }

// Close implements link.Conn.
func (s *sender) Close() error {
	s.closeOnce.Do(func() {
		err := s.stop()
		s.writing.Lock()
		defer s.writing.Unlock()
		s.closeErr = errors.Join(err, s.staging.close(), release(s.longRecords, nil), s.unregister())
	})
	return s.closeErr
}
