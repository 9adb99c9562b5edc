package stream

import (
	"encoding/json"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/pipeline"
)

// A sourceRing is the ring that a producer's frames come from, with the listeners that can read it. After the stream
// moves to a new ring, the old one lasts until its last connection closes, so a frozen consumer delays nobody else.
type sourceRing struct {
	source    link.Source
	shared    *pipeline.SharedRing // nil unless its slots can be lent
	listeners map[string]link.Listener
	missing   map[string]string // why each of the other links is not available
	users     atomic.Int32      // the session, and the connections
	fullSpeed bool
	free      func() // releases the buffer, which must outlive its registrations

	// Under the session's lock.
	number   uint32
	first    *format // the format of its first frame
	retiring bool    // it takes no more joins
	staged   bool    // a connection copies through pinned memory
}

func (r *sourceRing) memory() gpu.Memory { return r.source.Buffer.Memory() }

// offers asks each link afresh, as ports come and go. That can be slow, so the caller does not hold the session's lock.
func (r *sourceRing) offers(reserve bool) map[string]json.RawMessage {
	offers := map[string]json.RawMessage{}
	for name, l := range r.listeners {
		offer := l.Offer
		if reserver, ok := l.(link.Reserver); ok && reserve {
			offer = reserver.Reserve
		}
		offers[name], _ = json.Marshal(offer()) // it cannot fail, as the links' conformance suite shows
	}
	return offers
}

func (r *sourceRing) release() error {
	if r == nil || r.users.Add(-1) > 0 {
		return nil
	}
	defer r.free()
	return closeAll(r.listeners)
}

// setInput switches to the format and the ring of a newly opened stage. If the ring is the same, consumers stay
// connected.
func (s *producerSession) setInput(env *pipeline.Env, f *format) error {
	in := env.Inputs()[0]
	source := link.Source{Buffer: in.Buffer, Slots: in.Slots, SlotSize: in.SlotSize, SideDataSize: in.SideDataSize}
	if shared := in.SharedRing(); shared != nil {
		source.Shared = shared.Layout()
	}
	s.mu.Lock()
	s.env = env
	old := s.ring
	if old != nil && old.source == source && f.sharesRingWith(s.format) {
		defer s.mu.Unlock()
		s.format = f
		s.noteStaging()
		return nil
	}
	// Drain first: a lossless consumer may need a frame resent, which only a connection to the old ring can do.
	err := s.await(env.Context(), func() bool { return s.flow.Drained(s.now()) })
	if old != nil {
		old.retiring = true
	}
	s.mu.Unlock()
	if err != nil {
		return err
	}

	if old != nil {
		for _, l := range old.listeners {
			l.StopListening()
		}
	}
	ring, err := s.openRing(env, source, old == nil)
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.ring, s.format, ring.number = ring, f, s.flow.NewRing(s.now(), in.Slots)
	s.mu.Unlock()
	return old.release()
}

func (s *producerSession) openRing(env *pipeline.Env, source link.Source, first bool) (r *sourceRing, err error) {
	o := s.config.Options
	o.Allocator, o.Load = env.Alloc, expectedLoad(&env.Inputs()[0].Format)
	o.AwaitPort = !first || !s.config.strict() && !s.config.namesNIC() // a stream that is running outlasts an outage, whatever it requires
	if address := s.stream.LocalIP(); address != "" {
		s.natsAddress = address
	}
	o.OnFallback, o.OnRefusal, o.NATSAddress = s.fallbacks.note, s.logRefusal, s.natsAddress
	r = &sourceRing{source: source, shared: env.Inputs()[0].SharedRing(), fullSpeed: env.Inputs()[0].FullSpeed}
	if r.listeners, r.missing, err = s.config.listen(r.source, o); err != nil {
		return nil, s.config.explainZeroCopy(err, &env.Inputs()[0].Format)
	}
	r.free = env.Inputs()[0].Retain()
	r.users.Store(1)
	return r, nil
}

// noteStaging shows in the pipeline's graph that frames leave the GPU through pinned memory. The caller holds the lock.
func (s *producerSession) noteStaging() {
	if memory := s.ring.memory(); s.ring.staged && memory.OnDevice() {
		s.env.NoteCopy(memory, memory.Device().Pinned())
	}
}
