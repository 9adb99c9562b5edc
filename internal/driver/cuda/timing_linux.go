//go:build cgo

package cuda

import (
	"sync"
	"time"
	"unsafe"
)

var cuEventElapsedTime = sym("cuEventElapsedTime")

// answers holds places on the heap for the driver to write to, so that timing a frame allocates nothing.
var answers = sync.Pool{New: func() any { return new(float32) }}

func (c *context) NewTimingEvent() (Event, error) { return result[Event](c, cuEventCreate, 0) }

func (c *context) Elapsed(from, to Event) (time.Duration, error) {
	milliseconds := answers.Get().(*float32)
	defer answers.Put(milliseconds)
	err := c.enqueue(cuEventElapsedTime, uintptr(unsafe.Pointer(milliseconds)), uintptr(from), uintptr(to), 0)
	return time.Duration(float64(*milliseconds) * float64(time.Millisecond)), err
}
