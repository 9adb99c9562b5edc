package stages_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	natsserver "github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func verifiable(m gpu.Memory, frames uint64) pipeline.Source {
	return stages.Pattern(stages.PatternConfig{FrameBytes: 10_001, Frames: frames, Memory: m, Slots: 8, Verifiable: true})
}

func TestEverythingAboutAFrameArrives(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		in := &pipelinetest.Source{Memory: r.memory, Format: pipeline.Format{
			Kind: "odd", Type: pipeline.Int16, Shape: []int{3, 5}, Size: 30, Clock: pipeline.TAI, Attrs: map[string]string{"a": "<b>"},
		}}
		for i, n := range []int{30, 0, 1, 29} {
			in.Frames = append(in.Frames, pipelinetest.Frame{
				Data: bytes.Repeat([]byte{byte(i + 1)}, n), Sequence: 1<<32 - 2 + uint64(i), Captured: time.Unix(5, int64(i)),
				Flags: pipeline.Flags(i << 16), Metadata: bytes.Repeat([]byte{9}, pipeline.MaxMetadata-i),
			})
		}
		var got pipelinetest.Recording
		subscriber, consumer := s.subscribe("a.b", r.options(), &got)
		_, producer := s.publish("a.b", in)
		producer.succeeds()
		consumer.succeeds()
		if !got.Format.Equal(in.Format) || fmt.Sprint(got.Frames) != fmt.Sprint(in.Frames) {
			t.Errorf("got %+v\n%v\nwant %v", got.Format, got.Frames, in.Frames)
		}
		mode := map[string]string{"local": "ipc", "tcp": "staged", "rdma": "dmabuf"}[r.link]
		if !r.memory.OnDevice() {
			mode = "host"
		}
		if p := subscriber.Report().Path; p.Link != r.link || p.Producer != mode || p.Consumer != mode {
			t.Errorf("the path is %+v", p)
		}
	})
}

// The two lossy consumers are stuck until the producer has sent everything, and must not hold it up.
func TestThreePoliciesAtOnce(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		const frames = 300
		gate := make(chan struct{})
		stuck := pipeline.SinkFunc(func(ctx context.Context, _ pipeline.Frame) error {
			select {
			case <-gate:
			case <-ctx.Done():
			}
			return nil
		})
		lossless, a := s.subscribe("s", r.options(stages.Slots(3)), stages.Verify())
		drop, b := s.subscribe("s", r.options(stages.Slots(3), stages.Drop()), stages.Verify(), stuck)
		latest, c := s.subscribe("s", r.options(stages.Slots(3), stages.Latest()), stages.Verify(), stuck)
		publisher, producer := s.publish("s", verifiable(r.memory, frames), stages.WaitFor(3))
		a.succeeds()
		close(gate)
		b.succeeds()
		c.succeeds()
		producer.succeeds()
		if got := lossless.Report(); got.Frames != frames || proctest.Total(got.Dropped) != 0 {
			t.Errorf("lossless: %+v", got)
		}
		if got := drop.Report(); got.Frames != 3 || got.Dropped["no_credit"] == 0 {
			t.Errorf("drop: %+v", got)
		}
		if got := latest.Report(); got.Frames > 4 {
			t.Errorf("latest: %+v", got)
		}
		for _, subscriber := range []*stages.Subscriber{lossless, drop, latest} {
			mine, all := subscriber.Report(), publisher.Report().Consumers
			theirs := all[slices.IndexFunc(all, func(c stages.ConsumerReport) bool { return c.Policy == mine.Policy })]
			if mine.Frames+proctest.Total(mine.Dropped) != frames || !reflect.DeepEqual(mine.Dropped, theirs.Dropped) || mine.Frames != theirs.Frames {
				t.Errorf("the counts do not add up to %d:\nconsumer %+v\nproducer %+v", frames, mine, theirs)
			}
		}
	})
}

// The runtime watches only the frames that it counts as retained.
func TestPublishIsNotBlamedForTheSlotsThatASlowConsumerHoldsUp(t *testing.T) {
	s := newSite(t)
	stuck, _ := stuckSink()
	s.subscribe("s", []stages.SubscribeOption{stages.Slots(2)}, stuck)
	var publish *pipeline.Node
	publisher := stages.Publish(s.nc, "s")
	s.start(func(p *pipeline.Pipeline) { publish = p.From(verifiable(gpu.Host, 0)).To(publisher) })
	proctest.Eventually(t, "a full ring", func() bool { return publisher.Report().Frames >= 8 })
	if n := publish.Stats().Retained; n != 0 {
		t.Errorf("%d frames count as retained", n)
	}
}

// dmf-mxl/mxl#691 and #666: a reader got the slot being written, and old frames under new numbers.
func TestHeldFrameIsUnchangedAndSkipsAreCounted(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		for _, policy := range []stages.SubscribeOption{stages.Lossless(), stages.Drop(), stages.Latest()} {
			var held pipeline.Frame
			var first []byte
			var next, skipped uint64
			hold := pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
				if first == nil {
					held, first = f.Retain(), cudatest.Read(t, f.Data())
				}
				skipped, next = skipped+f.Sequence()-next, f.Sequence()+1
				return nil
			})
			subscriber, consumer := s.subscribe("s", r.options(stages.Slots(3), policy), stages.Verify(), hold)
			publisher, producer := s.publish("s", verifiable(r.memory, 0))
			proctest.Eventually(t, "twenty laps", func() bool { return subscriber.Report().Frames > 60 })
			producer.Drain()
			producer.succeeds()
			consumer.succeeds()
			if !bytes.Equal(cudatest.Read(t, held.Data()), first) {
				t.Error("the held frame changed")
			}
			held.Release(nil)
			if report := subscriber.Report(); skipped+publisher.Report().Frames-next != proctest.Total(report.Dropped) {
				t.Errorf("%d frames were skipped before %d of %d, but: %+v", skipped, next, publisher.Report().Frames, report)
			}
		}
	})
}

// openucx/ucx#4188: the NIC sent a slot before the copy into it had landed.
func TestSlowKernelBeforePublishSendsNoOldBytes(t *testing.T) {
	onEveryRoute(t, func(t *testing.T, s site, r route) { testSlowKernel(t, s, r) })
}

func testSlowKernel(t *testing.T, s site, r route, options ...stages.PublishOption) {
	d := r.memory.Device()
	if d == nil {
		t.Skip("host memory has no kernels")
	}
	delay, store := cudatest.Delay(t, d), cudatest.Load(t, d, "test_store")
	slow := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		stream, err := env.Stream(d)
		if err != nil {
			return nil, err
		}
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: r.memory, Slots: 2})
		return func(ctx context.Context, f pipeline.Frame) error {
			draft, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			delay(stream)
			return errors.Join(stream.Launch(store, gpu.Grid{}, gpu.Pointer(draft.Data()), gpu.Int64(int64(f.Sequence()+100))), draft.Send(8))
		}, err
	})
	var got pipelinetest.Recording
	_, consumer := s.subscribe("s", r.options(), &got)
	s.start(func(p *pipeline.Pipeline) {
		p.From(verifiable(gpu.Host, 10)).Then(slow).To(proctest.Publish(t, s.nc, "s", options...))
	}).succeeds()
	if consumer.succeeds(); len(got.Frames) != 10 {
		t.Fatalf("%d frames", len(got.Frames))
	}
	for i, f := range got.Frames {
		if word := binary.LittleEndian.Uint64(f.Data); word != uint64(i+100) {
			t.Errorf("frame %d holds %d", i, word)
		}
	}
}

func TestVerifyFindsOneWrongByte(t *testing.T) {
	inEachMemory(t, func(t *testing.T, m gpu.Memory) {
		good, err := pipelinetest.Run(t.Context(), verifiable(m, 3))
		if err != nil {
			t.Fatal(err)
		}
		// Made in this memory and checked on the host, so that the two kinds of arithmetic agree.
		if err := pipelinetest.Into(t.Context(), &pipelinetest.Source{Format: good.Format, Frames: good.Frames}, stages.Verify()); err != nil {
			t.Fatal(err)
		}
		for _, at := range []int{0, 5003, 10_000} {
			good.Frames[2].Data[at]++
			err := pipelinetest.Into(t.Context(), &pipelinetest.Source{Format: good.Format, Frames: good.Frames, Memory: m}, stages.Verify())
			refused(t, err, fmt.Sprintf("frame 2 is corrupt in the word at byte %d", at/8*8))
			good.Frames[2].Data[at]--
		}
	})
}

func TestToGPUAndBack(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		for _, m := range []gpu.Memory{gpu.Host, d.Pinned(), d.Memory()} {
			s := site{t: t}
			s.start(func(p *pipeline.Pipeline) {
				there := p.From(verifiable(m, 100)).Then(stages.ToGPU(0))
				there.To(stages.Verify())
				there.Then(stages.ToHost()).To(stages.Verify())
			}).succeeds()
		}
	})
}

func TestToHostTakesOneInput(t *testing.T) {
	_, err := pipelinetest.Join(t.Context(), stages.ToHost(), verifiable(gpu.Host, 1), verifiable(gpu.Host, 1))
	refused(t, err, "one input, not 2")
}

func TestPathThatCannotBeHad(t *testing.T) {
	s := newSite(t)
	s.publish("s", verifiable(gpu.Host, 1), stages.OverLink("tcp"))
	for _, option := range []stages.SubscribeOption{stages.OverLink("local"), stages.RequireZeroCopy(), stages.Card("nothing0")} {
		if _, consumer := s.subscribe("s", []stages.SubscribeOption{option}, stages.Verify()); !errors.Is(consumer.wait(), stages.ErrNoPath) {
			t.Errorf("got %v", consumer.err)
		}
	}
	_, consumer := s.subscribe("s", []stages.SubscribeOption{stages.Card("nothing0")}, stages.Verify())
	refused(t, consumer.wait(), "a NIC was given, so there is no fallback")
}

// A credit allocates in the NATS client and server, which are in this process. So the test looks at
// who allocated, with every allocation profiled.
func TestFramesDoNotAllocate(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector makes pools drop what they hold")
	}
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	checkProfileWorks(t)
	onEveryRoute(t, func(t *testing.T, s site, r route) {
		check := func(stream string, warm, frames, oneIn uint64, slots int, source func(*pipeline.Pipeline) *pipeline.Node) {
			subscriber, consumer := s.subscribe(stream, r.options(stages.Slots(slots)), nowhere)
			producer := s.start(func(p *pipeline.Pipeline) { source(p).To(proctest.Publish(t, s.nc, stream)) })
			after := func(n uint64) (map[string]int64, uint64) {
				for deadline := time.Now().Add(proctest.Patience); subscriber.Report().Frames < n; time.Sleep(50 * time.Millisecond) {
					if time.Now().After(deadline) {
						t.Fatal("the stream has stalled")
					}
				}
				return ownAllocations(), subscriber.Report().Frames
			}
			before, start := after(warm)
			now, end := after(start + frames)
			for function, n := range now {
				// What is left is done by the second, or is a queue reaching its full depth.
				if n -= before[function]; n > int64((end-start)/oneIn) {
					t.Errorf("%s: %s allocated %d times in %d frames", stream, function, n, end-start)
				}
			}
			producer.Drain()
			producer.succeeds()
			consumer.succeeds()
		}
		check("plain", 10_000, 20_000, 100, 256, func(p *pipeline.Pipeline) *pipeline.Node {
			return p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 256, Memory: r.memory, Slots: 256}))
		})
		if !r.memory.OnDevice() { // side data is in host memory anyway
			check("detections", 1000, 5000, 8, 32, func(p *pipeline.Pipeline) *pipeline.Node { return detections(p, r.memory, 0, false) })
		}
	})
}

func TestAttributesLargerThanANATSMessageArrive(t *testing.T) {
	server, err := natsd.Start(&natsserver.Options{Host: "127.0.0.1", MaxPayload: 64 << 10})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Shutdown()
	nc, err := stages.Connect(server.ClientURL())
	if err != nil {
		t.Fatal(err)
	}
	defer nc.Close()
	s, format := site{t, nc}, pipeline.Format{Size: 1, Attrs: map[string]string{"a": strings.Repeat("größer <", 100_000), "b": "c"}}
	var got pipelinetest.Recording
	s.publish("s", pipelinetest.Feed(format, []byte{1}))
	_, consumer := s.subscribe("s", nil, &got)
	if consumer.succeeds(); !maps.Equal(got.Format.Attrs, format.Attrs) || len(got.Frames) != 1 {
		t.Errorf("%d frames, with %d bytes of the first attribute", len(got.Frames), len(got.Format.Attrs["a"]))
	}
}

func TestAPublisherThatIsStillCheckingItsNameIsWaiting(t *testing.T) {
	s := newSite(t)
	asked := testenv.Must(s.nc.SubscribeSync("penstock.v1.describe.s")) // it never answers, so the check takes its full time
	publisher := proctest.Publish(t, s.nc, "s")
	if _, started := publisher.Status(); started {
		t.Error("it has a status before it runs")
	}
	s.start(func(p *pipeline.Pipeline) { p.From(verifiable(gpu.Memory{}, 1)).To(publisher) })
	testenv.Must(asked.NextMsg(proctest.Patience))
	if status, _ := publisher.Status(); status.State != "waiting" {
		t.Errorf("its state is %q", status.State)
	}
}
