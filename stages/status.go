package stages

import (
	"github.com/penstock-go/penstock/internal/control"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/status"
	"github.com/penstock-go/penstock/pipeline"
)

// A monitor answers for one end of a stream.
type monitor struct{ id control.ID }

// start is called each time that the end's stage opens.
func (m *monitor) start(env *pipeline.Env, stream control.Stream, look func(status.Query) status.End) error {
	if m.id == 0 {
		m.id = control.NewID()
	}
	stop, err := status.Answer(stream, func(q status.Query) status.End {
		e := look(q)
		e.ID, e.Stream, e.Process = m.id, stream.Name, control.Self()
		return e
	})
	env.Defer(stop)
	return err
}

func (p *Publisher) status(status.Query) status.End {
	r := p.Report()
	e := status.End{Role: status.Producer, State: "ended", Frames: r.Frames, Bytes: r.Bytes, Dropped: r.Dropped}
	for _, c := range r.Consumers {
		if c.State == string(flow.Streaming) {
			e.Peers = append(e.Peers, status.Peer{Process: c.Consumer, Policy: c.Policy, Group: c.Group, Frames: c.Frames, Dropped: c.Dropped, Path: (*status.Path)(c.Path)})
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := p.current; s != nil {
		e.State, e.Format, e.Slots = "streaming", s.offer.Format.String(), s.offer.Slots
	}
	return e
}

func (s *Subscriber) status(status.Query) status.End {
	r := s.Report()
	return status.End{
		Role: status.Consumer, State: r.State, Frames: r.Frames, Bytes: r.Bytes, Dropped: r.Dropped,
		Policy: r.Policy, Group: r.Group, Path: (*status.Path)(r.Path), Reconnects: r.Reconnects,
	}
}
