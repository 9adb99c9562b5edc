package locallink

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const (
	// chunkBytes is how much of a copy one goroutine takes at a time.
	chunkBytes = 128 << 10
	// shareFrom is the least for which another core is worth the time that it takes to wake.
	shareFrom = 4 * chunkBytes
)

// A crew copies between rings in host memory. One core cannot fill the memory bus, so a large batch is
// shared with helpers, which live until stop.
type crew struct {
	chunks []chunk
	bytes  int
	next   atomic.Int64
	busy   sync.WaitGroup
	call   chan struct{} // holds one for each helper
	gone   sync.WaitGroup
}

type chunk struct{ dst, src []byte }

func (c *crew) start(slotSize int) {
	if slotSize < chunkBytes/4 {
		return
	}
	c.call = make(chan struct{}, min(max(runtime.GOMAXPROCS(0)/4-1, 0), 3))
	for range cap(c.call) {
		c.gone.Go(func() {
			for range c.call {
				c.work()
				c.busy.Done()
			}
		})
	}
}

func (c *crew) stop() {
	if c.call != nil {
		close(c.call)
		c.gone.Wait()
	}
}

// add copies src to dst, by the time that flush returns.
func (c *crew) add(dst, src []byte) {
	if cap(c.call) == 0 {
		copy(dst, src)
		return
	}
	for at := 0; at < len(src); at += chunkBytes {
		c.chunks = append(c.chunks, chunk{dst[at:], src[at:min(at+chunkBytes, len(src))]})
	}
	c.bytes += len(src)
}

func (c *crew) flush() {
	if len(c.chunks) == 0 {
		return
	}
	c.next.Store(0)
	for range min(c.bytes/shareFrom, cap(c.call)) {
		c.busy.Add(1)
		c.call <- struct{}{}
	}
	c.work()
	c.busy.Wait()
	c.chunks, c.bytes = c.chunks[:0], 0
}

func (c *crew) work() {
	for i := c.next.Add(1) - 1; i < int64(len(c.chunks)); i = c.next.Add(1) - 1 {
		copy(c.chunks[i].dst, c.chunks[i].src)
	}
}
