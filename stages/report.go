package stages

import (
	"math"

	"github.com/penstock-go/penstock/internal/observe/clock"
	"github.com/penstock-go/penstock/internal/stream"
	"github.com/penstock-go/penstock/internal/stream/status"
)

// A Path says how a subscription's bytes travel.
//
//   - Link is "local", "rdma" or "tcp".
//   - Producer and Consumer say how each end's ring is reached: "host", or for GPU memory "ipc", "dmabuf", "peermem"
//     or "staged".
//   - ZeroCopy says that no CPU and no staging buffer touches the payload between the two rings.
//   - Encrypted says that the frames travel in TLS, which only the tcp link has.
//   - Why gives the reason for each fallback from a better path.
//
// Its String method leaves out the reasons: "rdma, dmabuf to staged, not zero-copy".
type Path = status.Path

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

func latencyOf(t stream.Times) Latency {
	l := Latency{P50: stream.Micros(t.P50), P99: stream.Micros(t.P99), Max: stream.Micros(t.Max), Uncorrected: t.ClockError == clock.Unknown}
	if !l.Uncorrected && (t.Count > 0 || t.Max > 0) {
		l.ClockError = new(math.Ceil(float64(t.ClockError)/100) / 10)
	}
	return l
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

	// Path is the newest connection's, and nil before the first.
	Path *Path `json:"path"`
	// Latency runs from [pipeline.Frame.Ingested], which for a live frame is its capture time, until the stage after
	// Subscribe starts to handle the frame.
	Latency Latency `json:"latency_us"`
	// Phases splits Latency, at the consumer only: "capture" is the time until the source sent the
	// frame, "producer" from then until Publish, "credit" the wait for a slot, "transfer" the time on
	// the link, and "queue" the wait in the consumer. "hold" follows, until the slot was free again.
	Phases map[string]Latency `json:"phases_us,omitempty"`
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
}

func consumerReport(s stream.ConsumerSnapshot) ConsumerReport {
	r := ConsumerReport{
		Consumer: s.Process, Policy: s.Policy, Group: s.Group, State: s.State,
		Offered: s.Offered, Frames: s.Frames, Bytes: s.Bytes, Seconds: s.Elapsed.Seconds(),
		Dropped: s.Dropped, GroupDropped: s.GroupDropped, Unconfirmed: s.Unconfirmed, Reconnects: s.Reconnects, Latency: latencyOf(s.Latency),
	}
	if s.Path != nil {
		r.Path = new(*s.Path)
	}
	if s.Phases != nil {
		r.Phases = map[string]Latency{}
	}
	for name, times := range s.Phases {
		r.Phases[name] = latencyOf(times)
	}
	return r
}

func producerReport(s stream.ProducerSnapshot) ProducerReport {
	r := ProducerReport{Frames: s.Frames, Bytes: s.Bytes, Seconds: s.Elapsed.Seconds(), Dropped: s.Dropped, Consumers: []ConsumerReport{}}
	for _, c := range s.Consumers {
		r.Consumers = append(r.Consumers, consumerReport(c))
	}
	for _, g := range s.Groups {
		r.Groups = append(r.Groups, GroupReport{g.Group, g.Policy, g.Offered, g.Frames, g.Dropped, g.Unconfirmed})
	}
	return r
}
