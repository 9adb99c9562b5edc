//go:build cgo

package cuda

var (
	cuCtxRecordEvent = sym("cuCtxRecordEvent")
	cuCtxSynchronize = sym("cuCtxSynchronize")
)

func (c *context) RecordAll(e Event) error {
	return c.enqueue(cuCtxRecordEvent, uintptr(c.handle), uintptr(e), 0, 0)
}

func (c *context) SyncAll() error { return c.call(cuCtxSynchronize) }
