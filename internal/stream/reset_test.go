package stream

import (
	"testing"

	"github.com/penstock-go/penstock/gpu"
)

// The second stream starts while the host seems to have no NIC at all.
func TestStreamsReturnToAResetNICOnMock(t *testing.T) {
	r := newRailRig(t)
	a, b := r.NICs[0], r.NICs[1]
	r.Do(func() { r.NICs = r.NICs[:1] })
	r.start(gpu.Host, 4096, Config{})
	r.expect(map[string]int{"a": 1})

	r.Remove(a)
	r.start(gpu.Host, 4096, Config{})
	r.expect(map[string]int{"tcp": 2})
	r.Add(a)
	r.expect(map[string]int{"a": 2})

	r.Add(b)
	r.Remove(a)
	r.expect(map[string]int{"b": 2})
	r.finish()
}
