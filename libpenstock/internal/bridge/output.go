package bridge

import (
	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/pipeline"
)

// An outputRequest asks Produce to create an output. That waits for consumers and has no timeout, so it may outlast
// the call of Send that asked for it.
type outputRequest struct {
	config pipeline.OutputConfig
	memory gpu.Memory // of the arrays, which is not always the ring's
	done   chan struct{}
	output *pipeline.Output // nil if it failed
}

// memoryFor returns the GPU that holds any of the arrays, or else the host. Empty arrays never move a ring, and nor
// do host arrays if it is pinned. A ring of parts stays on its GPU, because the parts that were there may only be absent.
func (p *Publication) memoryFor(arrays []Array) (gpu.Memory, error) {
	index, ofEmpty, empty := -1, -1, true
	for i := range arrays {
		a := &arrays[i]
		empty = empty && a.bytes == 0
		switch {
		case a.GPU < 0:
		case a.bytes == 0:
			ofEmpty = a.GPU
		case index >= 0 && a.GPU != index:
			return gpu.Host, config.Errorf("the parts are on GPUs %d and %d: move them to one", index, a.GPU)
		default:
			index = a.GPU
		}
	}
	switch o := p.current; {
	case index >= 0:
	case o == nil:
		index = ofEmpty
	case empty || o.config.Memory != o.memory || !isWhole(arrays) && len(o.config.Format.Parts) > 0:
		return o.memory, nil
	}
	if index < 0 {
		return gpu.Host, nil
	}
	if o := p.current; o != nil && o.memory.OnDevice() && o.memory.Device().Info().Index == index {
		return o.memory, nil
	}
	f, err := fenceAt(index)
	if err != nil {
		return gpu.Host, err
	}
	return f.device.Memory(), nil
}

// outputFor returns an output that the frame fits. It creates one if the current output will not do.
func (p *Publication) outputFor(limit *deadline, arrays []Array, h *Header) (*pipeline.Output, error) {
	memory, err := p.memoryFor(arrays)
	if err != nil {
		return nil, err
	}
	var old pipeline.Format
	if o := p.current; o != nil {
		if o.memory == memory && p.layout.fits(&o.config.Format, arrays, h) {
			return p.awaitOutput(limit)
		}
		old = o.config.Format
	}
	next, err := p.layout.next(old, arrays, h)
	if err == nil && p.current != nil {
		_, err = p.awaitOutput(limit)
	}
	if err != nil {
		return nil, err
	}
	c := pipeline.OutputConfig{Format: next, Memory: memory, Slots: config.Get[int](p.values, config.Slots), Live: p.live}
	c.Slow, c.AllowInline = true, true
	if memory.OnDevice() && (p.each && next.Size <= smallResult || isCompressed(&next)) {
		c.Memory = memory.Device().Pinned()
	}
	p.current = &outputRequest{config: c, memory: memory, done: make(chan struct{})}
	p.requests <- p.current
	return p.awaitOutput(limit)
}

// awaitOutput waits until Produce has created the current output.
func (p *Publication) awaitOutput(limit *deadline) (*pipeline.Output, error) {
	if err := limit.waitFor(p.current.done, p.stopping.Done()); err != nil {
		return nil, err
	}
	if p.current.output == nil || p.stopping.Err() != nil {
		return nil, errEnding
	}
	return p.current.output, nil
}
