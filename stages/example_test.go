package stages_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// connect stands in for stages.Connect(""), which connects to $NATS_URL. It starts a NATS server for one example.
func connect() (nc *nats.Conn, stop func()) {
	s, err := natsd.Start(&server.Options{Host: "127.0.0.1"})
	if err == nil {
		nc, err = stages.Connect(s.ClientURL())
	}
	if err != nil {
		log.Fatal(err)
	}
	return nc, func() { nc.Close(); s.Shutdown() }
}

func mustRun(p *pipeline.Pipeline) {
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// A test pattern becomes a stream. The consumer would usually be another program, on another server.
func ExamplePublish() {
	nc, stop := connect()
	defer stop()
	publisher := stages.Publish(nc, "site.test")
	producer := pipeline.New("edge")
	producer.From(stages.Pattern(stages.PatternConfig{FrameBytes: 1024, Frames: 100, Verifiable: true})).To(publisher)

	consumer := pipeline.New("core")
	consumer.From(stages.Subscribe(nc, "site.test")).To(stages.Verify())

	var both sync.WaitGroup
	both.Go(func() { mustRun(producer) })
	both.Go(func() { mustRun(consumer) })
	both.Wait()
	report := publisher.Report()
	fmt.Println(report.Frames, "published,", report.Consumers[0].Frames, "delivered")
	// Output: 100 published, 100 delivered
}

// A subscriber's report says which path its frames took. With the options OnGPU(0) and RequireZeroCopy(), the frames
// would arrive in GPU memory, and Run would fail rather than fall back to a path that copies them.
func ExampleSubscribe() {
	nc, stop := connect()
	defer stop()
	producer := pipeline.New("edge")
	producer.From(stages.Pattern(stages.PatternConfig{FrameBytes: 1024, Frames: 3})).To(stages.Publish(nc, "site.test"))

	subscriber := stages.Subscribe(nc, "site.test", stages.OverLink("tcp"))
	consumer := pipeline.New("core")
	consumer.From(subscriber).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		fmt.Println("frame", f.Sequence(), "has", f.Data().Len(), "bytes")
		return nil
	}))

	var both sync.WaitGroup
	both.Go(func() { mustRun(producer) })
	both.Go(func() { mustRun(consumer) })
	both.Wait()
	fmt.Println(subscriber.Report().Path)
	// Output:
	// frame 0 has 1024 bytes
	// frame 1 has 1024 bytes
	// frame 2 has 1024 bytes
	// tcp, host to host, not zero-copy
}

func ExampleFilter() {
	p := pipeline.New("example")
	p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 64, Frames: 10, Verifiable: true})).
		Then(stages.Filter(func(f pipeline.Frame) bool { return f.Sequence()%5 == 0 })).
		To(stages.Verify())
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(p.Dropped())
	// Output: map[filtered:8]
}
