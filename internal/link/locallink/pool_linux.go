package locallink

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const (
	// chunkBytes is how much of a copy one goroutine takes at a time.
	chunkBytes = 128 << 10
	// bytesPerWorker is the least work that repays the time to wake another core.
	bytesPerWorker = 4 * chunkBytes
)

// A workerPool copies between rings in host memory. One core cannot saturate the memory bus, so the caller shares a large batch
// with the pool's workers, which run until stop.
type workerPool struct {
	chunks []chunk
	bytes  int
	next   atomic.Int64
	busy   sync.WaitGroup
	wake   chan struct{} // its capacity is the number of workers
	exited sync.WaitGroup
}

type chunk struct{ dst, src []byte }

func (p *workerPool) start(slotSize int) {
	if slotSize < chunkBytes/4 {
		return
	}
	p.wake = make(chan struct{}, min(max(runtime.GOMAXPROCS(0)/4-1, 0), 3))
	for range cap(p.wake) {
		p.exited.Go(func() {
			for range p.wake {
				p.work()
				p.busy.Done()
			}
		})
	}
}

func (p *workerPool) stop() {
	if p.wake != nil {
		close(p.wake)
		p.exited.Wait()
	}
}

// add copies src to dst. The copy may not be done until flush returns.
func (p *workerPool) add(dst, src []byte) {
	if cap(p.wake) == 0 {
		copy(dst, src)
		return
	}
	for at := 0; at < len(src); at += chunkBytes {
		p.chunks = append(p.chunks, chunk{dst[at:], src[at:min(at+chunkBytes, len(src))]})
	}
	p.bytes += len(src)
}

func (p *workerPool) flush() {
	if len(p.chunks) == 0 {
		return
	}
	p.next.Store(0)
	for range min(p.bytes/bytesPerWorker, cap(p.wake)) {
		p.busy.Add(1)
		p.wake <- struct{}{}
	}
	p.work()
	p.busy.Wait()
	p.chunks, p.bytes = p.chunks[:0], 0
}

func (p *workerPool) work() {
	for i := p.next.Add(1) - 1; i < int64(len(p.chunks)); i = p.next.Add(1) - 1 {
		copy(p.chunks[i].dst, p.chunks[i].src)
	}
}
