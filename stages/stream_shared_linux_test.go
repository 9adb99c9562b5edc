package stages_test

import (
	"bytes"
	"context"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// onEverySharedRing runs a test in host memory, on the mock GPU and on a real one.
func onEverySharedRing(t *testing.T, test func(*testing.T, site, route)) {
	try := func(t *testing.T, d *gpu.Device) { test(t, newSite(t), route{"local", d.Memory()}) }
	t.Run("host", func(t *testing.T) { try(t, nil) })
	cudatest.Both(t, try)
}

func checkShared(t *testing.T, subscribers ...*stages.Subscriber) {
	t.Helper()
	for _, s := range subscribers {
		if p := s.Report().Path; p == nil || !p.SharedRing || !p.ZeroCopy || p.Link != "local" {
			t.Errorf("the path is %+v", p)
		}
	}
}

// The lossy consumers are stuck until the others have had every frame. Verify then finds their frames unchanged.
func TestASharedRingServesEveryPolicyAtOnce(t *testing.T) {
	onEverySharedRing(t, func(t *testing.T, s site, r route) {
		const frames = 300
		gate, shared := make(chan struct{}), stages.SharedRing()
		var runs []*run
		var sharing []*stages.Subscriber
		for _, policy := range []stages.SubscribeOption{stages.Drop(), stages.Latest()} {
			subscriber := proctest.Subscribe(t, s.nc, "s", r.options(shared, policy)...)
			sharing, runs = append(sharing, subscriber), append(runs, s.start(func(p *pipeline.Pipeline) {
				p.From(subscriber).Then(stages.Filter(func(pipeline.Frame) bool { <-gate; return true })).To(stages.Verify())
			}))
		}
		open := sync.OnceFunc(func() { close(gate) })
		t.Cleanup(open)
		var whole []*stages.Subscriber
		for _, options := range [][]stages.SubscribeOption{{shared, stages.RequireZeroCopy()}, {shared, stages.Slots(1)}, {}} {
			subscriber, consumer := s.subscribe("s", r.options(options...), stages.Verify())
			whole, runs = append(whole, subscriber), append(runs, consumer)
		}
		_, producer := s.publish("s", verifiable(r.memory, frames), stages.WaitFor(len(runs)))
		for _, consumer := range runs[2:] {
			consumer.succeeds()
		}
		open()
		for _, r := range append(runs, producer) {
			r.succeeds()
		}
		checkShared(t, append(sharing, whole[:2]...)...)
		for _, subscriber := range whole {
			if got := subscriber.Report(); got.Frames != frames {
				t.Errorf("lossless: %+v", got)
			}
		}
		for _, subscriber := range sharing {
			if got := subscriber.Report(); got.Frames < 1 || got.Frames > 4 || got.Offered != frames {
				t.Errorf("lossy: %+v", got)
			}
		}
	})
}

func TestASharedRingIsTheProducersOwnMemoryAndReadOnly(t *testing.T) {
	s := newSite(t)
	slots := make(chan []byte, 1)
	subscriber, consumer := s.subscribe("s", []stages.SubscribeOption{stages.SharedRing()}, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		(<-slots)[0] = 'b'
		if got := f.Data().Bytes()[0]; got != 'b' {
			t.Errorf("the producer's later write does not show: %q", got)
		}
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			if recover() == nil {
				t.Error("the consumer could write to the frame")
			}
		}()
		f.Data().Bytes()[0] = 'c'
		return nil
	}))
	_, producer := s.publish("s", pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}}))
		testenv.Must(out.Claim(ctx)).Discard() // so that the frame is not in the first slot
		d := testenv.Must(out.Claim(ctx))
		d.Data().Bytes()[0] = 'a'
		slots <- d.Data().Bytes()
		return d.Send(1)
	}))
	producer.succeeds()
	consumer.succeeds()
	checkShared(t, subscriber)
}

func TestASharingConsumerTakesOnlyItsLimitOfFrames(t *testing.T) {
	s := newSite(t)
	s.publish("s", verifiable(gpu.Host, 0), stages.WaitFor(0))
	for _, options := range [][]stages.SubscribeOption{{stages.Lossless()}, {stages.Drop()}, {stages.Latest()}, {stages.Group("g")}} {
		subscriber, consumer := s.subscribe("s", append(options, stages.SharedRing(), stages.Frames(20)), stages.Verify())
		consumer.succeeds()
		if checkShared(t, subscriber); subscriber.Report().Frames != 20 {
			t.Errorf("got %+v", subscriber.Report())
		}
	}
}

// Each consumer that leaves keeps every slot, so the stream can go on only in new memory.
func TestFramesKeptAfterLeavingASharedRingStayWhole(t *testing.T) {
	for name, build := range map[string]func(site, route, *pipeline.Pipeline) *pipeline.Node{
		"a source": func(_ site, r route, p *pipeline.Pipeline) *pipeline.Node { return p.From(verifiable(r.memory, 0)) },
		"a filter": func(_ site, r route, p *pipeline.Pipeline) *pipeline.Node {
			return p.From(verifiable(r.memory, 0)).Then(stages.Filter(func(pipeline.Frame) bool { return true }))
		},
		"a relay": func(s site, r route, p *pipeline.Pipeline) *pipeline.Node {
			s.publish("first", verifiable(r.memory, 0))
			return p.From(stages.Subscribe(s.nc, "first", route{"tcp", r.memory}.options(stages.Slots(8))...))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEverySharedRing(t, func(t *testing.T, s site, r route) {
				var next atomic.Uint64
				steady, running := s.subscribe("s", r.options(stages.SharedRing()), stages.Verify(), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
					if want := next.Add(1) - 1; f.Sequence() != want {
						t.Errorf("frame %d came in place of %d", f.Sequence(), want)
					}
					return nil
				}))
				s.start(func(p *pipeline.Pipeline) { build(s, r, p).To(proctest.Publish(t, s.nc, "s")) })
				proctest.Eventually(t, "a frame", func() bool { return next.Load() > 0 })

				var kept []pipeline.Frame
				var was [][]byte
				for range 2 {
					leaver, left := s.subscribe("s", r.options(stages.SharedRing(), stages.Frames(8)), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
						kept, was = append(kept, f.Retain()), append(was, cudatest.Read(t, f.Data()))
						return nil
					}))
					left.succeeds()
					checkShared(t, leaver)
					enough := next.Load() + 50
					proctest.Eventually(t, "more frames", func() bool { return next.Load() > enough })
				}
				running.Drain()
				running.succeeds()
				checkShared(t, steady)
				for i, f := range kept {
					if !bytes.Equal(cudatest.Read(t, f.Data()), was[i]) {
						t.Errorf("frame %d was overwritten", f.Sequence())
					}
					f.Release(nil)
				}
			})
		})
	}
}

func TestASharedRingFollowsChangesOfFormat(t *testing.T) {
	onEverySharedRing(t, func(t *testing.T, s site, r route) {
		sizes := []int{100, 50, 5000, 100}
		var kept []pipeline.Frame
		subscriber, consumer := s.subscribe("s", r.options(stages.SharedRing()), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			kept = append(kept, f.Retain())
			return nil
		}))
		_, producer := s.publish("s", pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
			for i, n := range sizes {
				d := testenv.Must(testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: n}, Memory: r.memory})).Claim(ctx))
				cudatest.Write(t, d.Data(), bytes.Repeat([]byte{byte(i + 1)}, n))
				testenv.NoError(t, d.Send(n))
			}
			return nil
		}))
		producer.succeeds()
		consumer.succeeds()
		if checkShared(t, subscriber); len(kept) != len(sizes) {
			t.Fatalf("got %d frames", len(kept))
		}
		for i, f := range kept { // the producer has freed its rings
			if f.Format().Size != sizes[i] || !bytes.Equal(cudatest.Read(t, f.Data()), bytes.Repeat([]byte{byte(i + 1)}, sizes[i])) {
				t.Errorf("frame %d is wrong, in the format %v", i, f.Format())
			}
			f.Release(nil)
		}
	})
}

func TestAConsumerThatCannotShareGetsCopiesAndSaysWhy(t *testing.T) {
	device := cudatest.Install(t).Device(t).Memory()
	const frames, ringBytes = 20, 8 * 10240
	from := func(source pipeline.Source) func(site, *pipeline.Pipeline) *pipeline.Node {
		return func(_ site, p *pipeline.Pipeline) *pipeline.Node { return p.From(source) }
	}
	chained := &pipelinetest.Source{Format: pipeline.Format{Size: 1, KeyFrames: true}}
	for range frames {
		chained.Frames = append(chained.Frames, pipelinetest.Frame{Data: []byte{1}, Flags: pipeline.KeyFrame})
	}
	for why, c := range map[string]struct {
		source func(site, *pipeline.Pipeline) *pipeline.Node
		option stages.SubscribeOption
		budget int
	}{
		"told to use only tcp":              {source: from(verifiable(gpu.Host, frames)), option: stages.OverLink("tcp")},
		"wants its frames in gpu:0":         {source: from(verifiable(gpu.Host, frames)), option: stages.OnGPU(0)},
		"wants its frames in host":          {source: from(verifiable(device, frames))},
		"key frames":                        {source: from(chained)},
		"has no room to replace its ring":   {source: from(verifiable(gpu.Host, frames)), budget: ringBytes * 3 / 2},
		"such as a device's own buffers or": {source: from(fixedRing(frames))},
		"another process's ring": {source: func(s site, p *pipeline.Pipeline) *pipeline.Node {
			s.publish("first", verifiable(gpu.Host, frames))
			return p.From(stages.Subscribe(s.nc, "first", stages.SharedRing()))
		}},
	} {
		t.Run(why, func(t *testing.T) {
			s, options := newSite(t), []stages.SubscribeOption{stages.SharedRing()}
			if c.option != nil {
				options = append(options, c.option)
			}
			subscriber, consumer := s.subscribe("s", options, &pipelinetest.Recording{})
			s.start(func(p *pipeline.Pipeline) { c.source(s, p).To(stages.Publish(s.nc, "s")) }, pipeline.WithMemoryBudget(c.budget)).succeeds()
			consumer.succeeds()
			if got := subscriber.Report(); got.Frames != frames || got.Path.SharedRing || !strings.Contains(got.Path.Why, "no shared ring: ") || !strings.Contains(got.Path.Why, why) {
				t.Errorf("%d frames came by %+v", got.Frames, got.Path)
			}
		})
	}
}

// fixedRing is a source whose memory could be mapped, but which cannot replace it.
func fixedRing(frames int) pipeline.Source {
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		buffer := testenv.Must(gpu.Host.AllocShared(4096))
		ring := testenv.Must(gpuring.Wrap(buffer, testenv.Must(gpuring.NewLayout(4, 8)), func() { _ = buffer.Free() }))
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Ring: ring})
		for i := 0; i < frames && err == nil; i++ {
			err = testenv.Must(out.Claim(ctx)).Send(8)
		}
		return err
	})
}
