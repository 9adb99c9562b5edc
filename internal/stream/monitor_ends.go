package stream

import (
	"encoding/hex"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/tracing"
)

// describeFormat describes video by its size and pixel format, because the shape of its planes would mislead.
func describeFormat(f pipeline.Format) string {
	text := f.String()
	if a := f.Attrs; f.Kind == "video" && a["pixels"] != "" {
		text = fmt.Sprintf("video %s×%s %s, %s-bit", a["width"], a["height"], a["pixels"], a["depth"])
	}
	return control.Printable(text, 200)
}

// The rest of this file implements the monitored interface, for Producer and for Consumer.

func (p *Producer) tick(time.Duration) {}

func (p *Producer) read(r *reading) {
	now := p.snapshot(false)
	r.frames, r.bytes = now.Frames, now.Bytes
	r.setDrops(now.Dropped)
}

func (p *Producer) status(e *status.End, _ status.Query) {
	now, s := p.Snapshot(), p.session.Load()
	e.Role, e.State, e.Dropped = status.Producer, stateEnded, now.Dropped
	for _, c := range now.Consumers {
		e.Unconfirmed += c.Unconfirmed
		if c.State == string(flow.Streaming) {
			path := *c.Path
			path.Why = "" // each consumer reports its own, and a thousand would not fit in one message
			e.Peers = append(e.Peers, status.Peer{Process: c.Process, Policy: c.Policy, Group: c.Group, Frames: c.Frames, Dropped: c.Dropped, Path: &path})
		}
	}
	for _, g := range now.Groups {
		e.Groups = append(e.Groups, status.Group{Name: g.Group, Policy: g.Policy, Dropped: g.Own})
	}
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.ring == nil {
		return
	}
	e.State, e.Format, e.GPU = stateStreaming, describeFormat(s.format.Format), gpuOf(s.ring.memory())
	e.Slots, e.SlotsUsed = s.ring.source.Slots, min(s.flow.Held(), s.ring.source.Slots)
	if len(e.Peers) == 0 && (s.frames == 0 || p.config.PauseWhenAlone) {
		e.State = stateWaiting
	}
}

func (c *Consumer) tick(usual time.Duration) {
	c.reviewSlow(tracing.Now(), usual)
	_ = c.stream.Fault() // redials if necessary; a consumer fails only when it next needs NATS
}

func (c *Consumer) read(r *reading) {
	now := c.snapshot()
	r.frames, r.bytes = now.Frames, now.Bytes
	r.setDrops(now.Dropped, now.GroupDropped)

	c.released.Lock()
	r.starved = c.released.starved
	if c.released.starvedSince != 0 {
		r.starved += max(c.now()-c.released.starvedSince, 0)
	}
	r.phases[status.Hold].Set(&c.released.hold)
	c.released.Unlock()

	t := &c.taken
	t.Lock()
	defer t.Unlock()
	r.latency.Set(&t.latency)
	for i := range t.phases {
		r.phases[i].Set(&t.phases[i])
	}
}

func (c *Consumer) status(e *status.End, q status.Query) {
	now, counts := tracing.Now(), c.snapshot()
	e.Role, e.State, e.Policy, e.Group = status.Consumer, counts.State, counts.Policy, counts.Group
	e.Dropped, e.GroupDropped, e.Reconnects, e.Path = counts.Dropped, counts.GroupDropped, counts.Reconnects, counts.Path
	e.Offered, e.Unconfirmed = counts.Offered, counts.Unconfirmed
	c.mu.Lock()
	e.GPU = gpuOf(c.memory)
	if s := c.current; s != nil {
		s.mu.Lock()
		if s.ring != nil {
			e.Format, e.Clock = describeFormat(s.format.Format), s.clock.status(now)
			e.Slots, e.SlotsUsed = len(s.ring.slots), len(s.ring.slots)-s.ring.claimed
		}
		s.mu.Unlock()
	}
	c.mu.Unlock()
	c.taken.Lock()
	if last := c.taken.last; !last.IsZero() {
		e.Idle = time.Since(last).Seconds()
	}
	c.taken.Unlock()

	c.released.Lock()
	defer c.released.Unlock()
	e.Slowest = c.released.listSlowest(now)
	if !q.Histograms {
		return
	}
	e.Histograms = map[string]status.Histogram{}
	for i, name := range append(status.PhaseNames[:], "latency") {
		var h status.Histogram
		for _, x := range c.released.exemplars[i] {
			if x.at != 0 {
				h.Exemplars = append(h.Exemplars, status.Exemplar{
					Seconds: x.time.Seconds(), Age: time.Duration(now - x.at).Seconds(),
					Trace: hex.EncodeToString(x.trace[:]), Span: hex.EncodeToString(x.span[:]),
				})
			}
		}
		e.Histograms[name] = h
	}
}
