package proctest

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/stages"
)

// Subscribe is [stages.Subscribe], and checks the counts when the test ends. Its pipeline must have returned by then.
func Subscribe(t testing.TB, nc *nats.Conn, stream string, options ...stages.SubscribeOption) *stages.Subscriber {
	s := stages.Subscribe(nc, stream, options...)
	t.Cleanup(func() { checkConsumer(t, s.Report()) })
	return s
}

// Publish does the same for [stages.Publish].
func Publish(t testing.TB, nc *nats.Conn, stream string, options ...stages.PublishOption) *stages.Publisher {
	p := stages.Publish(nc, stream, options...)
	t.Cleanup(func() { checkProducer(t, p.Report()) })
	return p
}

// checkConsumer checks offered = delivered + dropped + unconfirmed, for a consumer that has ended.
func checkConsumer(t testing.TB, r stages.ConsumerReport) {
	t.Helper()
	if r.Offered != r.Frames+Total(r.Dropped)+r.Unconfirmed {
		t.Errorf("a consumer's counts do not add up: %+v", r)
	}
}

// checkProducer does the same for every consumer and group of a producer that has ended. It also checks that each
// frame was offered to one of them, or is counted as having had no consumer.
func checkProducer(t testing.TB, r stages.ProducerReport) {
	t.Helper()
	placed := r.Dropped["no_consumer"]
	for _, c := range r.Consumers {
		if checkConsumer(t, c); c.Group == "" {
			placed += c.Offered
		}
	}
	for _, g := range r.Groups {
		if placed += g.Offered; g.Offered != g.Frames+Total(g.Dropped)+g.Unconfirmed {
			t.Errorf("a group's counts do not add up: %+v", g)
		}
	}
	if placed < r.Frames {
		t.Errorf("%d of a producer's frames are in no count: %+v", r.Frames-placed, r)
	}
}

// Total adds up the drops of all causes.
func Total(dropped map[string]uint64) (n uint64) {
	for _, count := range dropped {
		n += count
	}
	return n
}

// checkReport checks the counts of an end that wrote its report.
func (p *Process) checkReport() {
	text, _ := os.ReadFile(p.report) // one that was killed, or never started its stream, has none
	var producer stages.ProducerReport
	var consumer stages.ConsumerReport
	if json.Unmarshal(text, &producer) == nil && producer.Consumers != nil {
		checkProducer(p.t, producer)
	} else if json.Unmarshal(text, &consumer) == nil {
		checkConsumer(p.t, consumer)
	}
}
