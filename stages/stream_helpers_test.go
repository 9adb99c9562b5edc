package stages_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// A site is a NATS server of the test's own, and the pipelines that meet on it.
type site struct {
	t  testing.TB
	nc *nats.Conn
}

func newSite(t testing.TB) site {
	nc := proctest.Connect(t, proctest.NATS(t))
	return site{t, nc}
}

// A run is a pipeline in the background. The test's end cancels it.
type run struct {
	*pipeline.Pipeline
	t    testing.TB
	done chan struct{}
	err  error
}

func (s site) start(build func(*pipeline.Pipeline), options ...pipeline.Option) *run {
	options = append([]pipeline.Option{pipeline.WithLogger(slog.New(slog.DiscardHandler))}, options...)
	r := &run{Pipeline: pipeline.New("test", options...), t: s.t, done: make(chan struct{})}
	build(r.Pipeline)
	ctx, cancel := context.WithTimeout(context.Background(), proctest.Patience)
	go func() {
		defer close(r.done)
		r.err = r.Run(ctx)
	}()
	s.t.Cleanup(func() { cancel(); <-r.done })
	return r
}

func (r *run) wait() error {
	<-r.done
	return r.err
}

func (r *run) succeeds() {
	r.t.Helper()
	if err := r.wait(); err != nil {
		r.t.Fatal(err)
	}
}

func (s site) publish(stream string, source pipeline.Source, options ...stages.PublishOption) (*stages.Publisher, *run) {
	publisher := proctest.Publish(s.t, s.nc, stream, options...)
	return publisher, s.start(func(p *pipeline.Pipeline) { p.From(source).To(publisher) })
}

func (s site) subscribe(stream string, options []stages.SubscribeOption, sinks ...pipeline.Sink) (*stages.Subscriber, *run) {
	subscriber := proctest.Subscribe(s.t, s.nc, stream, options...)
	return subscriber, s.start(func(p *pipeline.Pipeline) {
		node := p.From(subscriber)
		for _, sink := range sinks {
			node.To(sink)
		}
	})
}

// A route is one way for a stream to go: a link, and the memory at both its ends.
type route struct {
	link   string
	memory gpu.Memory
}

// sharedRing stands for the local link, in a route whose consumer reads the producer's ring.
const sharedRing = "shared"

func (r route) options(more ...stages.SubscribeOption) []stages.SubscribeOption {
	if r.link == sharedRing {
		r.link, more = "local", append(more, stages.SharedRing())
	}
	if more = append(more, stages.OverLink(r.link)); r.memory.OnDevice() {
		more = append(more, stages.OnGPU(0))
	}
	return more
}

// onEveryRoute runs a test over each link, in host memory, on the mock GPU and on a real one. The
// rdma link has a mock NIC.
func onEveryRoute(t *testing.T, test func(*testing.T, site, route)) {
	for _, link := range []string{"local", "tcp", "rdma"} {
		t.Run(link, func(t *testing.T) {
			try := func(t *testing.T, d *gpu.Device) {
				if link == "rdma" {
					if fabric := verbstest.Install(t); d != nil {
						d = fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
					}
				}
				test(t, newSite(t), route{link, d.Memory()})
			}
			t.Run("host", func(t *testing.T) { try(t, nil) })
			cudatest.Both(t, try)
		})
	}
}
