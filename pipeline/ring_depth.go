package pipeline

import (
	"slices"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/host/sysfs"
)

// A slot takes 100 to 250 µs to go to another process and come back, and a large GPU copies a 4K frame in 8 µs. So it needs
// fullSpeedSlots to stay busy. A smaller GPU copies more slowly, and its BAR1 may be only 256 MiB.
const (
	fullSpeedSlots = 32

	largeGPU                     = 64 << 30
	largeGPUBytes, smallGPUBytes = 384 << 20, 128 << 20
)

// deepStages holds a token for each stage that has been given FullSpeedSlots. A few streams keep a GPU busy between them, and
// a process may have hundreds whose sources do not say how slow they are.
var deepStages = make(chan struct{}, 4)

// FullSpeedSlots returns the depth at which a ring keeps its GPU busy copying frames to or from another process. That is 32
// slots within 384 MiB, or within 128 MiB on a GPU of less than 64 GiB. It is also within a quarter of [Env.SpareMemory], an
// eighth of the GPU's free memory, and a sixteenth of its BAR1 if a NIC can reach it.
//
// It is 0 if that is no more than [Env.DefaultSlots]. It is 0 in host memory, in a feed, and under [WithMemoryBudget], where
// memory counts for more. It is also 0 while four other stages of the process, which have not ended, have had a depth from it.
func (e *Env) FullSpeedSlots(m gpu.Memory, slotSize int) int {
	return e.stage.fullSpeedSlots(m, slotSize)
}

func (s *stage) fullSpeedSlots(m gpu.Memory, slotSize int) int {
	if !m.OnDevice() || s.inFeed() || s.pipeline.budget.limit != 0 {
		return 0
	}
	free, err := m.Device().FreeBytes()
	if err != nil {
		return 0
	}
	bytes := min(deepRingBytes(m.Device().Info(), free, sysfs.Open("/")), s.spareMemory(m)/4)
	slots := min(bytes/max(slotSize, 1), fullSpeedSlots)
	if slots <= s.defaultSlots(slotSize, 0) || !s.takeDepth() {
		return 0
	}
	return slots
}

// deepRingBytes returns the most that a ring may take of a GPU for speed alone. The budget knows nothing of a model that has
// filled the GPU, nor of the other rings that a NIC must reach through BAR1.
func deepRingBytes(info gpu.Info, free int, system *sysfs.Tree) int {
	bytes := smallGPUBytes
	if info.Bytes >= largeGPU {
		bytes = largeGPUBytes
	}
	if bar1 := (pci.Device{Tree: system, Address: info.PCIAddress}).BAR1(); info.GPUDirect && bar1 > 0 {
		bytes = min(bytes, bar1/16)
	}
	return min(bytes, free/8)
}

// takeDepth reports whether the stage has one of the tokens of deepStages, or has just got one.
func (s *stage) takeDepth() bool {
	if s.deep.Load() {
		return true
	}
	select {
	case deepStages <- struct{}{}:
		if s.deep.Swap(true) { // another of its goroutines was first
			<-deepStages
		}
		return true
	default:
		return false
	}
}

func (s *stage) releaseDepth() {
	if s.deep.Swap(false) {
		<-deepStages
	}
}

// runsAtFullSpeed reports whether the port is a source's, whose frames go straight to another process as fast as that takes them.
func (p *port) runsAtFullSpeed(c *OutputConfig) bool {
	if s := p.stage; s.source == nil || c.Ring != nil || s.live || c.Live || c.Slow || p.pacer != nil || c.Format.Rate.perSecond() > 0 {
		return false
	}
	return slices.ContainsFunc(p.edges, func(e *edge) bool {
		lender, ok := e.to.sink.(Lender)
		return ok && lender.Lends()
	})
}
