package link

import "github.com/penstock-go/penstock/gpu"

// A Copier enqueues copies on a GPU stream, and merges adjacent ones. A burst of small frames in consecutive slots then costs
// one driver call.
type Copier struct {
	Stream   *gpu.Stream
	dst, src gpu.Span
	err      error
}

// Add copies src to dst, which has the same length. The copy may not be enqueued until Flush.
func (c *Copier) Add(dst, src gpu.Span) {
	if src.Len() == 0 {
		return
	}
	if adjacent(c.dst, dst) && adjacent(c.src, src) {
		c.dst, c.src = extend(c.dst, dst.Len()), extend(c.src, src.Len())
		return
	}
	c.enqueue()
	c.dst, c.src = dst, src
}

// Flush enqueues the pending copy. It returns an event that follows all the copies, and the first error.
func (c *Copier) Flush() (gpu.Event, error) {
	c.enqueue()
	return c.Stream.Record(), c.err
}

func (c *Copier) enqueue() {
	if c.err == nil {
		c.err = c.Stream.Copy(c.dst, c.src)
	}
	c.dst, c.src = gpu.Span{}, gpu.Span{}
}

func adjacent(a, b gpu.Span) bool {
	return a.Buffer() == b.Buffer() && a.Offset()+a.Len() == b.Offset()
}

func extend(s gpu.Span, n int) gpu.Span {
	return s.Buffer().Span().Slice(s.Offset(), s.Offset()+s.Len()+n)
}
