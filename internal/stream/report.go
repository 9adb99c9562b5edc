package stream

import (
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// The report types are public through aliases in package stages. Their field names and JSON keys are documented.

const causeNoConsumer = "no_consumer"

// A Latency summarises times in microseconds, over all frames.
type Latency struct {
	P50 float64 `json:"p50"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
	// ClockError bounds the error in any frame's time that comes from comparing two hosts' clocks.
	// It is 0 on one host, and nil while unknown.
	ClockError *float64 `json:"clock_error"`
	// Uncorrected says that some of the times include an unknown offset between two hosts' clocks.
	Uncorrected bool `json:"uncorrected"`
}

// Times summarises times in microseconds, over all frames or, at high rates, a sample of them.
type Times struct {
	P50 float64 `json:"p50"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

// A StageReport gives a stage's figures for the whole run.
type StageReport struct {
	Name   string `json:"name"`
	Source bool   `json:"source,omitempty"`
	Sink   bool   `json:"sink,omitempty"`
	// Side says that the stream's frames do not pass through the stage on their way to Publish, or from Subscribe.
	Side bool `json:"side,omitempty"`
	// Shared says that the stage serves a whole set of streams, so its figures are of all their frames.
	Shared  bool `json:"shared,omitempty"`
	Workers int  `json:"workers"`
	// Time is what the stage spends on a frame, less its waits for a free slot.
	Time Times `json:"time_us"`
	// Age is how old frames are when the stage starts on them. It is nil for a source, and before the first frame.
	Age *Times `json:"age_us,omitempty"`
	// Busy and Blocked are the fractions of the workers' time spent working, and waiting for a free slot.
	Busy    float64 `json:"busy"`
	Blocked float64 `json:"blocked"`
	// Dropped counts the frames that this stage dropped, by cause.
	Dropped map[string]uint64 `json:"dropped,omitempty"`
	// Method names the way in which the stage does its work, if it has several, and Fallback says why that is not the best.
	Method   string `json:"method,omitempty"`
	Fallback string `json:"fallback,omitempty"`
	// Error is the failure that ended the stage's branch.
	Error string `json:"error,omitempty"`
}

// A ConsumerReport accounts for one consumer's frames, as either end sees them. Once the consumer has ended,
//
//	Offered = Frames + Dropped + Unconfirmed
//
// Until then, the difference is the frames in flight.
type ConsumerReport struct {
	// Consumer is the consumer's host and process, as "host/pid".
	Consumer string `json:"consumer"`
	Policy   string `json:"policy"`
	Group    string `json:"group,omitempty"`
	// State is "waiting", "streaming", "ended" or, at the producer, "failed" or "evicted".
	State string `json:"state"`

	// Offered counts the stream's frames since the consumer joined, with those that the source lost. For a member
	// of a group, it counts those that the group handed to it.
	Offered uint64 `json:"offered"`
	// Frames and Bytes count what was delivered, and not dropped by any of the consumer's stages.
	Frames uint64 `json:"frames"`
	Bytes  uint64 `json:"bytes"`
	// Seconds runs from the first frame to the last.
	Seconds float64           `json:"seconds"`
	Dropped map[string]uint64 `json:"dropped"`
	// GroupDropped counts, at a member of a group, the frames since its joining that no member could take.
	GroupDropped map[string]uint64 `json:"group_dropped,omitzero"`
	// Unconfirmed counts the frames that the other end never confirmed: those that an evicted consumer had not
	// released, or that were in flight when the producer was lost.
	Unconfirmed uint64 `json:"unconfirmed"`
	Reconnects  uint64 `json:"reconnects"`
	// PathChanges counts the times that the stream went on by another link or NIC, after a break or without one.
	PathChanges uint64 `json:"path_changes"`
	// Discontinuities counts, at the consumer only, the frames after its first that had [pipeline.Discontinuity], as
	// after a camera's outage. DiscontinuitySeconds adds up the capture time from the frame before each.
	Discontinuities      uint64  `json:"discontinuities,omitzero"`
	DiscontinuitySeconds float64 `json:"discontinuity_seconds,omitzero"`

	// Path is the newest connection's, and nil before the first.
	Path *status.Path `json:"path"`
	// Latency runs from [pipeline.Frame.Ingested], which for a live frame is its capture time, until the stage after
	// Subscribe starts to handle the frame.
	Latency Latency `json:"latency_us"`
	// Phases splits Latency, at the consumer only: "capture" is the time until the source sent the
	// frame, "producer" from then until Publish, "credit" the wait for a slot, "transfer" the time on
	// the link, and "queue" the wait in the consumer. "hold" follows, until the slot was free again.
	Phases map[string]Latency `json:"phases_us,omitempty"`
	// Age runs from the same moment as Latency, until a sink starts to handle the frame. With several sinks after
	// Subscribe, it is that of the one whose median is highest. It is nil at the producer, and before the first frame.
	Age *Times `json:"age_us,omitempty"`
	// Stages lists, at the consumer only, the stages after Subscribe and then the side stages.
	Stages []StageReport `json:"stages,omitempty"`
}

// UnderWay returns how many of the offered frames are still in flight.
func (r ConsumerReport) UnderWay() uint64 {
	counted := r.Frames + r.Unconfirmed
	for _, n := range r.Dropped {
		counted += n
	}
	return r.Offered - min(counted, r.Offered)
}

// A GroupReport accounts for a group: for all its members, and for the frames that none could take.
type GroupReport struct {
	Group       string            `json:"group"`
	Policy      string            `json:"policy"`
	Offered     uint64            `json:"offered"`
	Frames      uint64            `json:"frames"`
	Dropped     map[string]uint64 `json:"dropped"`
	Unconfirmed uint64            `json:"unconfirmed"`
}

// A ProducerReport accounts for a stream at its producer.
type ProducerReport struct {
	// Frames and Bytes count what came to Publish.
	Frames uint64 `json:"frames"`
	Bytes  uint64 `json:"bytes"`
	// Seconds runs from when the first frame came until the last had been passed on.
	Seconds float64 `json:"seconds"`
	// Dropped counts the frames that the source or a stage before Publish dropped, and as "no_consumer" those
	// of Frames that were offered to nobody.
	Dropped map[string]uint64 `json:"dropped"`
	// Consumers lists the present ones and the last 1,024 that have gone, in the order of joining.
	Consumers []ConsumerReport `json:"consumers"`
	Groups    []GroupReport    `json:"groups,omitempty"`
	// Stages lists the stages before Publish, and then the side stages.
	Stages []StageReport `json:"stages,omitempty"`
}

func pathOf(p link.Path) *status.Path {
	text := control.Printable
	return &status.Path{
		Link: text(p.Link, 16), Producer: text(p.Producer, 16), Consumer: text(p.Consumer, 16),
		ZeroCopy: p.ZeroCopy(), SharedRing: p.Shared, Encrypted: p.Encrypted, Why: text(p.Why, 4096),
		ProducerNIC: text(p.ProducerNIC, 80), ConsumerNIC: text(p.ConsumerNIC, 80),
	}
}

// pathChanged reports whether a stream has gone on by another link, or another NIC at either end.
func pathChanged(from, to *status.Path) bool {
	return from != nil && (from.Link != to.Link || from.ProducerNIC != to.ProducerNIC || from.ConsumerNIC != to.ConsumerNIC)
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

// Report returns the stream's counts so far. It may be called at any time, from any goroutine.
func (p *Producer) Report() ProducerReport {
	r, s := ProducerReport{Dropped: map[string]uint64{}, Consumers: []ConsumerReport{}}, p.session.Load()
	if s == nil {
		return r
	}
	r.Stages = p.monitor.stages.Load().report()
	s.mu.Lock()
	defer s.mu.Unlock()
	r.Frames, r.Bytes, r.Seconds, r.Dropped = s.frames, s.bytes, (s.last - s.first).Seconds(), s.ownDrops()
	r.Consumers = s.consumerReports()
	for _, g := range s.flow.Groups() {
		r.Groups = append(r.Groups, GroupReport{g.Group, string(g.Policy), g.Offered, g.Delivered, byCause(g.Dropped), g.Unconfirmed})
	}
	return r
}

// ownDrops counts the frames that were dropped before they were offered to a consumer. The caller holds the lock.
func (s *producerSession) ownDrops() map[string]uint64 {
	dropped := map[string]uint64{}
	for _, node := range append(s.node.Upstream(), s.node) {
		addCauses(dropped, node.Stats().Dropped)
	}
	if n := s.flow.DroppedNoConsumer(); n > 0 {
		dropped[causeNoConsumer] += n
	}
	return dropped
}

// consumerReports leaves out previews. The caller holds the lock.
func (s *producerSession) consumerReports() []ConsumerReport {
	reports := []ConsumerReport{}
	for _, a := range s.flow.Accounts() {
		if who, summary := s.peers[a.Member], a.Summary; !a.Preview {
			reports = append(reports, ConsumerReport{
				Consumer: who.process.String(), Policy: string(a.Policy), Group: a.Group, State: string(a.Outcome),
				Offered: a.Offered, Frames: a.Delivered, Dropped: byCause(a.Dropped), Unconfirmed: a.Unconfirmed,
				Bytes: summary.Bytes, Seconds: summary.Elapsed.Seconds(), Reconnects: who.reconnects, PathChanges: who.pathChanges, Path: new(*who.path),
				Latency: newLatency(summary.P50, summary.P99, summary.Max, summary.ClockError, summary.Max > 0),
			})
		}
	}
	return reports
}

// Report covers all the producers that the consumer has had. It may be called at any time, from any goroutine.
func (c *Consumer) Report() ConsumerReport {
	r, t := c.counts(), &c.taken
	r.Stages = c.monitor.stages.Load().report()
	for _, s := range r.Stages {
		if s.Sink && !s.Side && s.Age != nil && (r.Age == nil || s.Age.P50 > r.Age.P50) {
			r.Age = s.Age
		}
	}
	c.released.Lock()
	r.Phases = map[string]Latency{status.PhaseNames[status.Hold]: latencyOf(&c.released.hold, 0)}
	c.released.Unlock()
	t.Lock()
	defer t.Unlock()
	r.Latency, r.Seconds = latencyOf(&t.latency, t.clockError), (t.last - t.first).Seconds()
	clockErrors := [status.Hold]uint32{status.Transfer: t.clockError} // only a transfer is timed by two clocks
	for i := range t.phases {
		r.Phases[status.PhaseNames[i]] = latencyOf(&t.phases[i], clockErrors[i])
	}
	return r
}

// counts is Report without the times.
func (c *Consumer) counts() ConsumerReport {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := ConsumerReport{
		Consumer: control.Self().String(), Policy: string(c.policy), Group: c.config.Group, State: c.state,
		Reconnects: c.reconnects, PathChanges: c.pathChanges, Dropped: map[string]uint64{},
		Discontinuities: c.breaks.count.Load(), DiscontinuitySeconds: float64(c.breaks.micros.Load()) / 1e6,
	}
	if c.path != nil {
		r.Path = new(*c.path)
	}
	if c.node != nil { // read first, so that Frames never exceeds Offered
		stats := c.node.Stats()
		r.Frames, r.Bytes = stats.Frames, stats.Bytes
		addCauses(r.Dropped, stats.DroppedLater)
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
