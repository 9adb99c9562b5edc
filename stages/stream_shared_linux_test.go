package stages_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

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
	try := func(t *testing.T, d *gpu.Device) { test(t, newSite(t), route{sharedRing, d.Memory()}) }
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
		gate := make(chan struct{})
		var runs []*run
		var sharing []*stages.Subscriber
		for _, policy := range []stages.SubscribeOption{stages.Drop(), stages.Latest()} {
			subscriber := proctest.Subscribe(t, s.nc, "s", r.options(policy)...)
			sharing, runs = append(sharing, subscriber), append(runs, s.start(func(p *pipeline.Pipeline) {
				p.From(subscriber).Then(stages.Filter(func(pipeline.Frame) bool { <-gate; return true })).To(stages.Verify())
			}))
		}
		open := sync.OnceFunc(func() { close(gate) })
		t.Cleanup(open)
		var whole []*stages.Subscriber
		for _, options := range [][]stages.SubscribeOption{
			r.options(stages.RequireZeroCopy()), r.options(stages.Slots(1)), route{"local", r.memory}.options(),
		} {
			subscriber, consumer := s.subscribe("s", options, stages.Verify())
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

func TestASharedRingIsTheProducersOwnMemory(t *testing.T) {
	s := newSite(t)
	slots := make(chan []byte, 1)
	subscriber, consumer := s.subscribe("s", []stages.SubscribeOption{stages.SharedRing()}, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		(<-slots)[0] = 'b'
		if got := f.Data().Bytes()[0]; got != 'b' {
			t.Errorf("the producer's later write does not show: %q", got)
		}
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

// leaveWithFrames runs a consumer that keeps its n frames after it has left. release checks that they are as they came.
func (s site) leaveWithFrames(r route, n uint64) (_ *stages.Subscriber, release func()) {
	var kept []pipeline.Frame
	var was [][]byte
	subscriber, consumer := s.subscribe("s", r.options(stages.Frames(n)), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		kept, was = append(kept, f.Retain()), append(was, cudatest.Read(s.t, f.Data()))
		return nil
	}))
	consumer.succeeds()
	return subscriber, func() {
		for i, f := range kept {
			if !bytes.Equal(cudatest.Read(s.t, f.Data()), was[i]) {
				s.t.Errorf("frame %d was overwritten", f.Sequence())
			}
			f.Release(nil)
		}
	}
}

// The consumer that leaves keeps every slot, so the stream can go on only in new memory.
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
				steady, running := s.subscribe("s", r.options(), stages.Verify(), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
					if want := next.Add(1) - 1; f.Sequence() != want {
						t.Errorf("frame %d came in place of %d", f.Sequence(), want)
					}
					return nil
				}))
				s.start(func(p *pipeline.Pipeline) { build(s, r, p).To(proctest.Publish(t, s.nc, "s")) })
				proctest.Eventually(t, "a frame", func() bool { return next.Load() > 0 })

				leaver, unchanged := s.leaveWithFrames(r, 8)
				checkShared(t, leaver)
				enough := next.Load() + 50
				proctest.Eventually(t, "more frames", func() bool { return next.Load() > enough })
				running.Drain()
				running.succeeds()
				checkShared(t, steady)
				unchanged()
			})
		})
	}
}

// The recorder's stage is stuck until the producer has sent everything, which it can only do from a new ring.
func TestAConsumerOfCopiesKeepsItsBacklogWhenASharedRingIsReplaced(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		const frames = 40
		var opened atomic.Int32
		gate := make(chan struct{})
		recorder := proctest.Subscribe(t, s.nc, "s", r.options(stages.Slots(frames))...)
		recording := s.start(func(p *pipeline.Pipeline) {
			source := p.From(recorder)
			source.Then(stages.Filter(func(pipeline.Frame) bool { <-gate; return true })).To(stages.Verify())
			source.To(openCounter{&opened})
		})
		open := sync.OnceFunc(func() { close(gate) })
		t.Cleanup(open)
		publisher, producer := s.publish("s", verifiable(r.memory, frames), stages.WaitFor(2))
		leaver, unchanged := s.leaveWithFrames(route{sharedRing, r.memory}, 8)
		checkShared(t, leaver)
		proctest.Eventually(t, "every frame to be published", func() bool { return publisher.Report().Frames == frames })
		open()
		recording.succeeds()
		producer.succeeds()
		if unchanged(); recorder.Report().Frames != frames || opened.Load() != 1 {
			t.Errorf("its stages opened %d times, and it reports %+v", opened.Load(), recorder.Report())
		}
	})
}

// sharedMemory counts the process's pipes, and its files and mappings of shared rings and queues.
func sharedMemory() (n int) {
	for _, fd := range testenv.Must(filepath.Glob("/proc/self/fd/*")) {
		if to, _ := os.Readlink(fd); strings.HasPrefix(to, "pipe:") || strings.Contains(to, "memfd:penstock") {
			n++
		}
	}
	return n + bytes.Count(testenv.Must(os.ReadFile("/proc/self/maps")), []byte("memfd:penstock"))
}

func TestConsumersCanKeepOnlyThreeOldRingsAlive(t *testing.T) {
	s, r, before := newSite(t), route{sharedRing, gpu.Host}, sharedMemory()
	var rings atomic.Int32
	producer := s.start(func(p *pipeline.Pipeline) {
		source := p.From(verifiable(gpu.Host, 0)).Pace(500)
		source.To(proctest.Publish(t, s.nc, "s", stages.WaitFor(0)))
		source.To(openCounter{&rings})
	})
	var releases []func()
	for i := range int32(3) {
		subscriber, release := s.leaveWithFrames(r, 1)
		checkShared(t, subscriber)
		releases = append(releases, release)
		proctest.Eventually(t, "a new ring", func() bool { return rings.Load() == i+2 })
	}
	try := func() *stages.Path {
		subscriber, consumer := s.subscribe("s", r.options(stages.Frames(3)), stages.Verify())
		consumer.succeeds()
		return subscriber.Report().Path
	}
	if path := try(); path.SharedRing || !strings.Contains(path.Why, "still keep 3 old rings") {
		t.Errorf("the fourth consumer's path is %+v", path)
	}
	releases[1]()
	proctest.Eventually(t, "the ring to be shared again", func() bool { return try().SharedRing })
	producer.Drain()
	producer.succeeds()
	releases[0]()
	releases[2]()
	proctest.Eventually(t, "every ring and pipe to be closed", func() bool { return sharedMemory() <= before })
}

// An openCounter is a sink that counts how often it is opened.
type openCounter struct{ n *atomic.Int32 }

func (c openCounter) OpenSink(context.Context, *pipeline.Env) (pipeline.Handler, error) {
	c.n.Add(1)
	return func(context.Context, pipeline.Frame) error { return nil }, nil
}

func TestASharedRingCarriesPartsRowsMetadataAndItems(t *testing.T) {
	onEverySharedRing(t, testDetections)
}

func TestASharedRingLendsNoFrameBeforeItsKernelHasEnded(t *testing.T) {
	onEverySharedRing(t, func(t *testing.T, s site, r route) {
		testSlowKernel(t, s, r)
		testSlowKernel(t, newSite(t), r, stages.BusyPoll()) // the link then waits for the kernel
	})
}

// With many cores, one goroutine polls for all the consumers. A credit that it missed as it went to sleep would stop the stream.
func TestAFastSharedRingGoesOnAfterEachPause(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	const frames = 2000
	s, r := newSite(t), route{sharedRing, gpu.Host}
	var runs []*run
	var subscribers []*stages.Subscriber
	for i, link := range []string{sharedRing, sharedRing, sharedRing, "local"} {
		subscriber, consumer := s.subscribe("s", route{link, r.memory}.options(), stages.Verify(), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if f.Sequence()%400 == uint64(100*i) {
				time.Sleep(time.Millisecond)
			}
			return nil
		}))
		subscribers, runs = append(subscribers, subscriber), append(runs, consumer)
	}
	source := stages.Pattern(stages.PatternConfig{FrameBytes: 64, Frames: frames, Slots: 32, Verifiable: true})
	_, producer := s.publish("s", source, stages.WaitFor(len(runs)))
	for _, r := range append(runs, producer) {
		r.succeeds()
	}
	checkShared(t, subscribers[:3]...)
	for _, subscriber := range subscribers {
		if got := subscriber.Report(); got.Frames != frames {
			t.Errorf("got %+v", got)
		}
	}
}

func TestAGroupDividesTheFramesOfASharedRing(t *testing.T) {
	onEverySharedRing(t, func(t *testing.T, s site, r route) {
		var seen [200]atomic.Int32
		count := pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error { seen[f.Sequence()].Add(1); return nil })
		a, first := s.subscribe("s", r.options(stages.Group("g")), stages.Verify(), count)
		b, second := s.subscribe("s", r.options(stages.Group("g")), stages.Verify(), count)
		_, third := s.subscribe("s", route{"tcp", r.memory}.options(stages.Group("g")), stages.Verify(), count)
		_, producer := s.publish("s", verifiable(r.memory, uint64(len(seen))), stages.WaitFor(3))
		for _, r := range []*run{producer, first, second, third} {
			r.succeeds()
		}
		checkShared(t, a, b)
		for i := range seen {
			if n := seen[i].Load(); n != 1 {
				t.Errorf("frame %d came %d times", i, n)
			}
		}
	})
}

func TestEachStreamOfASetSharesItsRingIfItCan(t *testing.T) {
	s := newSite(t)
	s.publish("cam.a", file(30))
	s.publish("cam.b", file(20))
	s.publish("cam.tcp", file(10), stages.OverLink("tcp"))
	k := s.take("cam.*", nil, stages.SharedRing(), stages.WaitForStreams(3))
	k.ends("cam.a=30 cam.b=20 cam.tcp=10")
	report := k.set.Report()
	for _, r := range report.Streams {
		if want := r.Stream != "cam.tcp"; r.Path.SharedRing != want || r.Path.ZeroCopy != want {
			t.Errorf("the path of %s is %+v", r.Stream, r.Path)
		}
	}
	if p := report.Path; p != nil && (p.SharedRing || p.ZeroCopy) {
		t.Errorf("one stream was copied, but the path of them all is %+v", p)
	}
}

func TestAStageThatWritesToASharedFrameFailsAndSaysWhy(t *testing.T) {
	device := cudatest.Install(t).Device(t) // on a real GPU, the fault would fail the later tests too
	for name, c := range map[string]struct {
		memory gpu.Memory
		write  func(gpu.Span) error
	}{
		"the CPU": {gpu.Host, func(data gpu.Span) error { clear(data.Bytes()); return nil }},
		"a copy":  {device.Memory(), func(data gpu.Span) error { return gpu.Copy(data, gpu.WrapBytes([]byte{1}).Span()) }},
	} {
		s, r := newSite(t), route{sharedRing, c.memory}
		_, writer := s.subscribe("s", r.options(stages.Drop()), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error { return c.write(f.Data()) }))
		_, reader := s.subscribe("s", r.options(), stages.Verify())
		_, producer := s.publish("s", verifiable(r.memory, 20), stages.WaitFor(2))
		if err := writer.wait(); err == nil || !strings.Contains(err.Error(), "frames of a shared ring are") {
			t.Errorf("a write by %s gave %v", name, err)
		}
		reader.succeeds()
		producer.succeeds()
	}
}

func TestASharedRingFollowsChangesOfFormat(t *testing.T) {
	onEverySharedRing(t, func(t *testing.T, s site, r route) {
		sizes := []int{100, 50, 5000, 100}
		var kept []pipeline.Frame
		subscriber, consumer := s.subscribe("s", r.options(), pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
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
