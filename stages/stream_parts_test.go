package stages_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/rdma"
	"github.com/penstock-go/penstock/stages"
)

// noise is where the tests' frames take their bytes from. Frame n starts at an offset that depends on n.
var noise = func() []byte {
	b := make([]byte, 1<<17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func noiseOf(sequence uint64, salt, n int) []byte { return noise[int(sequence%1000)*7+salt:][:n] }

const (
	longestNote = pipeline.MaxNamedMetadata - 8 // with the tag, all that a frame may have
	cameraEpoch = 1_700_000_000_000_000
)

// The longest name that a stream may have.
var cameraName = strings.Repeat("c", 200)

// A detection says what the frame with a sequence number holds.
type detection struct{ maskRows, scoreRows, boxRows, note, items int }

func detectionOf(sequence uint64) detection {
	if sequence%13 == 12 { // no bytes at all
		return detection{pipeline.Absent, pipeline.Absent, 0, 5, 1}
	}
	n := int(sequence)
	return detection{30, []int{1, pipeline.Absent, 1}[n%3], n % 11, []int{0, 1, 1024, longestNote, 50}[n%5], n % 4}
}

func (d detection) lengths() map[string]int {
	return map[string]int{"mask": d.maskRows * 100, "score": d.scoreRows * 4, "boxes": d.boxRows * 16}
}

// detections is a source and a processor that use everything that a frame can hold. With no frames, they do not end.
// The payloads are written only if fill is set.
func detections(p *pipeline.Pipeline, memory gpu.Memory, frames uint64, fill bool) *pipeline.Node {
	camera := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 9, Metadata: map[string]int{"tag": 8}}, Slots: 8})
		for n := uint64(0); err == nil && (frames == 0 || n < frames); n++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				d.SetID(pipeline.ID{Stream: cameraName, Epoch: cameraEpoch, Sequence: n})
				d.SetCaptured(time.Unix(1000, int64(n)))
				err = errors.Join(d.SetNamedMetadata("tag", noiseOf(n, 1, 8)), d.SetMetadata(noiseOf(n, 2, 3)), d.Send(9))
			}
		}
		return err
	})
	return p.From(camera).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Memory: memory, Slots: 8, Format: pipeline.Format{
			Parts: []pipeline.Format{
				{Name: "mask", Shape: []int{30, 100}},
				{Name: "score", Type: pipeline.Float32, Shape: []int{1}},
				{Name: "boxes", Type: pipeline.Float32, Shape: []int{10, 4}, VariableRows: true},
			},
			Metadata: map[string]int{"note": longestNote}, Items: 3,
		}})
		return func(ctx context.Context, f pipeline.Frame) error {
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			n, want := f.Sequence(), detectionOf(f.Sequence())
			for _, name := range []string{"mask", "score", "boxes"} {
				if part := d.Part(name); fill {
					err = errors.Join(err, gpu.Copy(part, gpu.WrapBytes(noiseOf(n, int(name[0]), part.Len())).Span()))
				}
			}
			for i := range want.items {
				err = errors.Join(err, d.AddItem(f, 2-i, time.Duration(i-1)))
			}
			return errors.Join(err, d.SetNamedMetadata("note", noiseOf(n, 3, want.note)), d.SendRows(want.maskRows, want.scoreRows, want.boxRows))
		}, err
	}))
}

// checkDetections fails its pipeline at the first frame that is not as [detections] made it.
func checkDetections(stream string) pipeline.Sink {
	return pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		n, want := f.Sequence(), detectionOf(f.Sequence())
		if id := f.ID(); id.Stream != stream || id.Epoch != cameraEpoch {
			return fmt.Errorf("a frame is %+v", id)
		}
		for name, length := range want.lengths() {
			part := f.Part(name)
			got := make([]byte, part.Data.Len())
			if len(got) > 0 {
				if err := gpu.Copy(gpu.WrapBytes(got).Span(), part.Data); err != nil {
					return err
				}
			}
			if part.Present != (length >= 0) || !bytes.Equal(got, noiseOf(n, int(name[0]), max(length, 0))) {
				return fmt.Errorf("frame %d: the part %s has %d bytes, which are not the %d that were sent", n, name, len(got), length)
			}
		}
		if rows := f.Part("boxes").Rows; rows != want.boxRows || len(f.Items()) != want.items {
			return fmt.Errorf("frame %d has %d boxes and %d items, want %+v", n, rows, len(f.Items()), want)
		}
		if !bytes.Equal(f.NamedMetadata("note"), noiseOf(n, 3, want.note)) || !bytes.Equal(f.NamedMetadata("tag"), noiseOf(n, 1, 8)) ||
			!bytes.Equal(f.Metadata(), noiseOf(n, 2, 3)) {
			return fmt.Errorf("frame %d has the wrong metadata", n)
		}
		for i, it := range f.Items() {
			if it.ID != (pipeline.ID{Stream: cameraName, Epoch: cameraEpoch, Sequence: n}) || it.Index != 2-i || it.Offset != time.Duration(i-1) ||
				it.Length != 9 || !it.Captured.Equal(time.Unix(1000, int64(n))) || !it.Ingested.Equal(f.Ingested()) ||
				!bytes.Equal(it.NamedMetadata("tag"), noiseOf(n, 1, 8)) {
				return fmt.Errorf("item %d of frame %d is %+v", i, n, it)
			}
		}
		return nil
	})
}

// testDetections sends them to a lossless consumer, through a relay to another, and to two lossy ones.
func testDetections(t *testing.T, s site, r route) {
	const frames = 66
	direct, a := s.subscribe("s", r.options(stages.Slots(3)), checkDetections("s"))
	_, relay := s.subscribe("s", r.options(stages.Slots(5)), proctest.Publish(t, s.nc, "relayed"))
	relayed, b := s.subscribe("relayed", r.options(stages.Slots(4)), checkDetections("relayed"))
	_, c := s.subscribe("s", r.options(stages.Slots(3), stages.Drop()), checkDetections("s"))
	_, d := s.subscribe("s", r.options(stages.Slots(3), stages.Latest()), checkDetections("s"))
	producer := s.start(func(p *pipeline.Pipeline) {
		detections(p, r.memory, frames, true).To(proctest.Publish(t, s.nc, "s", stages.WaitFor(4)))
	})
	for _, run := range []*run{a, b, c, d, relay, producer} {
		run.succeeds()
	}
	if a, b := direct.Report(), relayed.Report(); a.Frames != frames || b.Frames != frames || a.Path.Link != r.link && !a.Path.SharedRing || a.Path.SharedRing != (r.link == sharedRing) {
		t.Errorf("they report %+v and %+v", a, b)
	}
}

func TestPartsRowsMetadataAndItemsArrive(t *testing.T) { onEveryRoute(t, testDetections) }

// lab/test runs this on Soft-RoCE, where the mock GPU's memory is staged.
func TestPartsRowsMetadataAndItemsArriveOnVerbs(t *testing.T) {
	port, err := rdma.Open("")
	if err != nil {
		testenv.Missing(t, testenv.Verbs, err)
	}
	defer port.Close()
	t.Run("host", func(t *testing.T) { testDetections(t, newSite(t), route{"rdma", gpu.Host}) })
	if testenv.Must(port.Info()).Emulated { // a real NIC must not be given the mock GPU's memory
		t.Run("staged", func(t *testing.T) {
			testDetections(t, newSite(t), route{"rdma", cudatest.Install(t).Device(t).Memory()})
		})
	}
}

// The sink is stuck while the newest frame is replaced again and again, and the last waits for it until after END.
func TestTheFrameThatLatestHoldsBackKeepsItsSideData(t *testing.T) {
	for _, link := range []string{"local", "tcp"} {
		s := newSite(t)
		stuck, letGo := stuckSink()
		subscriber, consumer := s.subscribe("s", route{link: link}.options(stages.Slots(4), stages.Latest()), checkDetections("s"), stuck)
		producer := s.start(func(p *pipeline.Pipeline) { detections(p, gpu.Host, 0, true).To(proctest.Publish(t, s.nc, "s")) })
		proctest.Eventually(t, "frames to be replaced", func() bool { return subscriber.Report().Dropped["superseded"] > 100 })
		producer.Drain()
		producer.succeeds()
		letGo()
		consumer.succeeds()
	}
}

// The first formats share a ring, whose room for side data the first of them sets. Then the side data outgrows it.
func TestDeclarationsChangeWithinAStream(t *testing.T) {
	parts := func(size int, attr string) []pipeline.Format {
		return []pipeline.Format{{Name: "a", Size: size}, {Name: "b", Size: 8, VariableRows: true, Attrs: map[string]string{"x": attr}}}
	}
	huge := strings.Repeat("larger than a message of NATS ", 40_000)
	formats := []pipeline.Format{{Parts: parts(600, huge), Metadata: map[string]int{"m0": 500}}}
	for i := 1; i < 20; i++ {
		formats = append(formats, pipeline.Format{Parts: parts(600-i, ""), Metadata: map[string]int{fmt.Sprint("m", i): 400 + i}})
	}
	formats = append(formats, pipeline.Format{Size: 5}, pipeline.Format{Parts: parts(1, huge[:100_000])},
		pipeline.Format{Parts: parts(1, ""), Metadata: map[string]int{"more": 5000}, Items: 2})
	for i := range formats {
		formats[i] = testenv.Must(formats[i].Complete())
	}
	source := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		for i, format := range formats {
			out, err := env.NewOutput(pipeline.OutputConfig{Format: format, Slots: 8})
			if err != nil {
				return err
			}
			d, err := out.Claim(ctx)
			if err != nil {
				return err
			}
			for name, n := range format.Metadata {
				err = d.SetNamedMetadata(name, noiseOf(uint64(i), 0, n))
			}
			if err := errors.Join(err, d.SendRows(i%6)); err != nil {
				return err
			}
		}
		return nil
	})
	for _, link := range []string{"local", "tcp"} {
		s, got := newSite(t), &pipelinetest.Recording{}
		subscriber, consumer := s.subscribe("s", route{link: link}.options(), got)
		_, producer := s.publish("s", source)
		producer.succeeds()
		consumer.succeeds()
		if !slices.EqualFunc(got.Formats, formats, pipeline.Format.Equal) || len(got.Frames) != len(formats) {
			t.Fatalf("%s: got %v, and %+v", link, got.Formats, subscriber.Report())
		}
		for i, f := range got.Frames {
			for name, n := range formats[i].Metadata {
				if !bytes.Equal(f.NamedMetadata[name], noiseOf(uint64(i), 0, n)) || len(f.Parts["b"]) != i%6 {
					t.Errorf("%s: frame %d has %d bytes of %s, and %d rows", link, i, len(f.NamedMetadata[name]), name, len(f.Parts["b"]))
				}
			}
		}
	}
}

// idLog returns a sink that passes on each frame's identity.
func idLog() (pipeline.Sink, chan pipeline.ID) {
	ids := make(chan pipeline.ID, 100)
	return pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		ids <- f.ID()
		return nil
	}), ids
}

func TestARestartedProducersFramesHaveNewIDsAlsoAfterARelay(t *testing.T) {
	s := newSite(t)
	atSource, sent := idLog()
	atRelay, relayed := idLog()
	atEnd, arrived := idLog()
	s.subscribe("a", []stages.SubscribeOption{stages.Follow()}, atRelay, stages.Publish(s.nc, "b"))
	s.subscribe("b", nil, atEnd)
	seen := map[pipeline.ID]bool{}
	for range 3 {
		s.start(func(p *pipeline.Pipeline) {
			source := p.From(verifiable(gpu.Host, 2))
			source.To(atSource)
			source.To(proctest.Publish(t, s.nc, "a"))
		}).succeeds()
		proctest.Eventually(t, "the frames", func() bool { return len(arrived) == 2 && len(relayed) == 2 })
		for sequence := range uint64(2) {
			first := <-sent
			if first.Stream != "" || first.Sequence != sequence || seen[first] {
				t.Errorf("the source sent %+v after %v", first, seen)
			}
			seen[first] = true
			for stream, got := range map[string]pipeline.ID{"a": <-relayed, "b": <-arrived} {
				if want := (pipeline.ID{Stream: stream, Epoch: first.Epoch, Sequence: sequence}); got != want {
					t.Errorf("got %+v, want %+v", got, want)
				}
			}
		}
	}
}

// A depthSink reports the depth of its input's ring.
type depthSink chan int

func (d depthSink) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	d <- env.Inputs()[0].Slots
	return nowhere.OpenSink(ctx, env)
}

func TestLargeSideDataLimitsARingsDepth(t *testing.T) {
	// About 4 MB for each frame of one byte, whose ring would have 1,024 slots, or 4,096 if it records a live stream.
	format := pipeline.Format{Size: 1, Items: 60, Metadata: map[string]int{"m": 64 << 10}}
	s := newSite(t)
	s.publish("s", &pipelinetest.Source{Format: format, Frames: make([]pipelinetest.Frame, 1), Live: true}, stages.WaitFor(3))
	for limit, options := range map[int][]stages.SubscribeOption{8: nil, 33: {stages.KeepAll()}} {
		depth := make(depthSink, 1)
		s.subscribe("s", append(options, stages.OverLink("tcp")), depth)
		if got := <-depth; got != limit {
			t.Errorf("a ring of %d slots, want %d", got, limit)
		}
	}
	_, greedy := s.subscribe("s", []stages.SubscribeOption{stages.Slots(1000)}, nowhere)
	refused(t, greedy.wait(), "use at most 133 slots")
}
