package stream

import (
	"maps"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// Reports, `penstock ls`, the metrics and the C library all read the snapshots in this file.

const causeNoConsumer = "no_consumer"

// Counts is a snapshot of a ledger. Once no frames are in flight, Offered = Frames + Dropped + Unconfirmed.
type Counts struct {
	Offered, Frames, Unconfirmed uint64
	Dropped                      map[string]uint64
}

// A ConsumerSnapshot is one consumer's ledger, as either end has it. Package stages documents the fields.
type ConsumerSnapshot struct {
	Counts
	Process, Policy, Group, State string
	GroupDropped                  map[string]uint64
	Bytes, Reconnects             uint64
	Elapsed                       time.Duration
	Path                          *status.Path
	Latency                       Times
	Phases                        map[string]Times
}

// A GroupSnapshot is one group's ledger.
type GroupSnapshot struct {
	Counts
	Group, Policy string
	Own           map[string]uint64 // the drops that no member could take
}

// A ProducerSnapshot is a stream's ledger.
type ProducerSnapshot struct {
	Frames, Bytes uint64
	Elapsed       time.Duration
	Dropped       map[string]uint64
	Consumers     []ConsumerSnapshot
	Groups        []GroupSnapshot
}

func pathOf(p link.Path) *status.Path {
	text := control.Printable
	return &status.Path{
		Link: text(p.Link, 16), Producer: text(p.Producer, 16), Consumer: text(p.Consumer, 16),
		ZeroCopy: p.ZeroCopy(), Encrypted: p.Encrypted, Why: text(p.Why, 4096),
	}
}

func byCause(drops flow.Drops) map[string]uint64 {
	causes := map[string]uint64{}
	for cause, n := range drops {
		if n > 0 {
			causes[flow.Cause(cause).String()] = n
		}
	}
	return causes
}

func addCauses(to, from map[string]uint64) {
	for cause, n := range from {
		to[cause] += n
	}
}

func countsOf(c flow.Counts) Counts {
	return Counts{c.Offered, c.Delivered, c.Unconfirmed, byCause(c.Dropped)}
}

// Snapshot may be called at any time, from any goroutine.
func (p *Producer) Snapshot() ProducerSnapshot { return p.snapshot(true) }

// Status returns what the producer answers to a status query, or false if it has not started.
func (p *Producer) Status() (status.End, bool) { return p.monitor.Status() }

// Status returns what the consumer answers to a status query, or false if it has not started.
func (c *Consumer) Status() (status.End, bool) { return c.monitor.Status() }

func (p *Producer) snapshot(withConsumers bool) ProducerSnapshot {
	r, s := ProducerSnapshot{Dropped: map[string]uint64{}}, p.session.Load()
	if s == nil {
		return r
	}
	for _, node := range append(p.monitor.node.Upstream(), p.monitor.node) {
		addCauses(r.Dropped, node.Stats().Dropped)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.Frames, r.Bytes, r.Elapsed = s.frames, s.bytes, s.last.Sub(s.first)
	if n := s.flow.DroppedNoConsumer(); n > 0 {
		r.Dropped[causeNoConsumer] += n
	}
	if !withConsumers {
		return r
	}
	for _, a := range s.flow.Accounts() {
		if who, summary := s.peers[a.Member], a.Summary; !a.Preview {
			r.Consumers = append(r.Consumers, ConsumerSnapshot{
				Counts: countsOf(a.Counts), Process: who.process.String(), Policy: string(a.Policy), Group: a.Group, State: string(a.Outcome),
				Bytes: summary.Bytes, Reconnects: who.reconnects, Elapsed: summary.Elapsed, Path: who.path,
				Latency: Times{P50: summary.P50, P99: summary.P99, Max: summary.Max, ClockError: summary.ClockError},
			})
		}
	}
	for _, g := range s.flow.Groups() {
		r.Groups = append(r.Groups, GroupSnapshot{countsOf(g.Counts), g.Group, string(g.Policy), byCause(g.Own)})
	}
	return r
}

// Snapshot covers all the producers that the consumer has had. It may be called at any time, from any goroutine.
func (c *Consumer) Snapshot() ConsumerSnapshot {
	r := c.snapshot()
	r.Latency, r.Elapsed = c.taken.summary()
	r.Phases = map[string]Times{}
	for i, times := range c.phaseTimes() {
		r.Phases[status.PhaseNames[i]] = times
	}
	return r
}

// snapshot leaves out the times.
func (c *Consumer) snapshot() ConsumerSnapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := ConsumerSnapshot{
		Process: control.Self().String(), Policy: string(c.policy), Group: c.config.Group, State: c.state,
		Reconnects: c.reconnects, Path: c.path, Counts: Counts{Dropped: map[string]uint64{}},
	}
	if c.node != nil { // read first, so that Frames never exceeds Offered
		stats := c.node.Stats()
		r.Frames, r.Bytes = stats.Frames, stats.Bytes
		maps.Copy(r.Dropped, stats.DroppedLater)
	}
	totals := c.finished
	if c.current != nil {
		c.current.addTo(&totals, false)
	}
	r.Offered, r.Unconfirmed = totals.offered, totals.unconfirmed
	if r.Group != "" {
		r.GroupDropped = byCause(totals.groupDropped)
	}
	addCauses(r.Dropped, byCause(totals.dropped))
	return r
}
