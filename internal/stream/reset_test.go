package stream

import (
	"testing"

	"github.com/penstock-go/penstock/gpu"
)

func TestStreamReturnsToAResetNICOnMock(t *testing.T) {
	r := newRailRig(t)
	r.setDown("b")
	nic := r.NICs[0]
	r.start(gpu.Host, 4096, Config{})
	r.expect(map[string]int{"a": 1})
	r.Remove(nic)
	r.expect(map[string]int{"tcp": 1})
	r.Add(nic)
	r.expect(map[string]int{"a": 1})
	r.finish()
}
