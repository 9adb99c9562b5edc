package rdmalink

import "sync"

// maxLoad limits one stream's load, so that no sum overflows.
const maxLoad = 1 << 40

// A loadTable adds up, for each of this process's ports, the bytes a second that its streams expect to carry. Measured rates
// would not do: a stream has none when it joins, and saturated ports all have the same.
type loadTable struct {
	mu     sync.Mutex
	byPort map[string]int64
}

// A port carries both directions at once, so they have a table each. The third is for the joins that producers expect.
var sending, receiving, expected = newLoadTable(), newLoadTable(), newLoadTable()

func newLoadTable() *loadTable { return &loadTable{byPort: map[string]int64{}} }

func (t *loadTable) of(port string) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byPort[port]
}

// claim adds a load to the port that choose returns, until release is called. Nothing else is claimed in between, so streams
// that choose at once see each other. release may be called again.
func (t *loadTable) claim(load int64, choose func(loads map[string]int64) (port string)) (release func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	port := choose(t.byPort)
	t.byPort[port] += load
	return sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.byPort[port] -= load
	})
}
