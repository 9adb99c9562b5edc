package stages

import (
	"encoding/hex"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/control"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/observe"
	"github.com/penstock-go/penstock/internal/status"
	"github.com/penstock-go/penstock/pipeline"
)

// describeFormat gives a picture by its size and pixels, as the shape of its planes would mislead.
func describeFormat(f pipeline.Format) string {
	text := f.String()
	if a := f.Attrs; f.Kind == "video" && a["pixels"] != "" {
		text = fmt.Sprintf("video %s×%s %s, %s-bit", a["width"], a["height"], a["pixels"], a["depth"])
	}
	return control.Printable(text, 200)
}

// A publisherView is a Publisher as its monitor sees it.
type publisherView struct{ *Publisher }

func (p publisherView) tick(time.Duration) {}

func (p publisherView) read(r *reading) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r.frames, r.bytes, r.dropped = p.frames, p.bytes, p.unheard
}

func (p publisherView) status(e *status.End, _ status.Query) {
	r := p.Report()
	e.Role, e.State, e.Dropped = status.Producer, "ended", r.Dropped
	for _, c := range r.Consumers {
		if c.State != string(flow.Streaming) {
			continue
		}
		c.Path.Why = "" // the consumer tells, and a thousand would not fit in a message
		e.Peers = append(e.Peers, status.Peer{Process: c.Consumer, Policy: c.Policy, Group: c.Group, Frames: c.Frames, Dropped: c.Dropped, Path: (*status.Path)(c.Path)})
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.current
	if s == nil {
		return
	}
	e.State, e.Format, e.GPU, e.Slots, e.SlotsUsed = "streaming", describeFormat(s.offer.Format), s.offer.GPU, s.offer.Slots, s.flow.Held()
	if len(e.Peers) == 0 && (p.frames == 0 || p.settings.pause) {
		e.State = "waiting"
	}
}

// audience returns how many consumers there are besides previews. The caller holds the lock.
func (s *publication) audience() int { return s.flow.Consumers() - len(s.previews) }

// A subscriberView is a Subscriber as its monitor sees it.
type subscriberView struct{ *Subscriber }

func (s subscriberView) tick(usual time.Duration) { s.reviewSlow(observe.Now(), usual) }

func (s subscriberView) read(r *reading) {
	s.mu.Lock()
	dropped := s.allDropped()
	r.dropped, r.lost, r.starved = dropped.Total()+s.superseded, dropped.Total(), s.released.starved
	if since := s.released.starvedSince; since != 0 && s.current != nil {
		r.starved += max(s.current.now()-since, 0)
	}
	r.phases[status.Hold].Set(&s.released.hold)
	s.mu.Unlock()

	t := &s.taken
	t.Lock()
	defer t.Unlock()
	r.frames, r.bytes = t.latency.Count(), t.bytes
	r.latency.Set(&t.latency)
	for i := range t.phases {
		r.phases[i].Set(&t.phases[i])
	}
}

func (s subscriberView) status(e *status.End, q status.Query) {
	now := observe.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	e.Role, e.State, e.Policy, e.Group = status.Consumer, s.state, string(s.policy), s.settings.group
	e.Dropped, e.Reconnects, e.GPU = dropsOf(s.allDropped(), s.superseded), s.reconnects, gpuOf(s.memory)
	if e.Slowest = s.released.listSlowest(now); s.path != nil {
		e.Path = new(status.Path(*s.path))
	}
	if c := s.current; c != nil {
		e.Format, e.Clock = describeFormat(c.offer.Format), c.clock.status(now)
		e.Slots, e.SlotsUsed = len(c.ring.slots), len(c.ring.slots)-c.ring.claimed
	}
	s.taken.Lock()
	if last := s.taken.last; !last.IsZero() {
		e.Idle = time.Since(last).Seconds()
	}
	s.taken.Unlock()
	if !q.Histograms {
		return
	}
	e.Histograms = map[string]status.Histogram{}
	for i, name := range append(status.PhaseNames[:], "latency") {
		var h status.Histogram
		for _, x := range s.released.exemplars[i] {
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
