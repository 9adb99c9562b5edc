package stages_test

import (
	"context"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// storing is a source of 8-byte frames. For each, it calls before, launches a kernel that stores the frame's number plus 1,
// and sends the frame. At the end it calls after.
func storing(t *testing.T, device *gpu.Device, frames int, before func(*gpu.Stream), after func()) pipeline.Source {
	store := cudatest.Load(t, device, "test_store")
	return pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		stream := testenv.Must(env.Stream(device))
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: device.Memory(), Slots: 8})
		for n := 0; err == nil && n < frames; n++ {
			var d pipeline.Draft
			if d, err = out.Claim(ctx); err == nil {
				time.Sleep(2 * time.Millisecond) // for Publish to become idle, which it usually is between a sensor's frames
				before(stream)
				err = errors.Join(stream.Launch(store, gpu.Grid{}, gpu.Pointer(d.Data()), gpu.Int64(int64(n+1))), d.Send(8))
			}
		}
		after()
		return err
	})
}

// stored is a sink for the frames of storing. It calls each after it has checked one.
func stored(t *testing.T, each func()) pipeline.Sink {
	return pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		if got := binary.LittleEndian.Uint64(cudatest.Read(t, f.Data())); got != f.Sequence()+1 {
			t.Errorf("frame %d holds %d, so it was sent before its kernel had run", f.Sequence(), got)
		}
		each()
		return nil
	})
}

func TestEveryConsumerGetsOnlyFinishedFrames(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, device *gpu.Device) {
		s, frames := newSite(t), make(chan struct{}, 3)
		var consumers []*run
		for _, r := range []route{{"local", device.Memory()}, {"local", gpu.Host}, {"tcp", gpu.Host}} {
			_, consumer := s.subscribe("s", r.options(), stored(t, func() { frames <- struct{}{} }))
			consumers = append(consumers, consumer)
		}
		delay, sent := cudatest.Delay(t, device), 0
		awaitLast := func() { // so that the links are idle
			for i := 0; i < 3 && sent > 0; i++ {
				<-frames
			}
			sent++
		}
		_, producer := s.publish("s", storing(t, device, 6, func(s *gpu.Stream) { awaitLast(); delay(s) }, awaitLast), stages.WaitFor(3))
		for _, r := range append(consumers, producer) {
			r.succeeds()
		}
	})
}

// The source enqueues all its kernels at once, but each runs only when the consumer has the frame before. So the consumer
// keeps up, and must lose nothing.
func TestUnfinishedFramesTakeNoRoomFromALossyConsumer(t *testing.T) {
	for name, policy := range map[string]stages.SubscribeOption{"drop": stages.Drop(), "latest": stages.Latest()} {
		t.Run(name, func(t *testing.T) {
			const frames = 7
			s, device, kernels := newSite(t), cudatest.Install(t).Device(t), make(chan func(), frames+1)
			runNext := func() { (<-kernels)() }
			subscriber, consumer := s.subscribe("s", route{"local", device.Memory()}.options(policy), stored(t, runNext))
			_, producer := s.publish("s", storing(t, device, frames,
				func(s *gpu.Stream) { kernels <- cudatest.Hold(t, s) },
				func() { kernels <- func() {}; runNext() }))
			consumer.succeeds()
			producer.succeeds()
			if r := subscriber.Report(); r.Frames != frames {
				t.Errorf("%d of %d frames arrived, and these were dropped: %v", r.Frames, frames, r.Dropped)
			}
		})
	}
}

func TestAFaultedKernelsFrameIsNeverDelivered(t *testing.T) {
	s, device := newSite(t), cudatest.Install(t).Device(t)
	_, _ = s.subscribe("s", route{"local", gpu.Host}.options(), stored(t, func() { t.Error("the frame was delivered") }))
	store, resume := cudatest.Load(t, device, "test_store"), func() {}
	_, producer := s.publish("s", storing(t, device, 1, func(s *gpu.Stream) {
		resume = cudatest.Hold(t, s)
		testenv.NoError(t, s.Launch(store, gpu.Grid{}, gpu.Int64(0), gpu.Int64(0))) // to a null pointer
	}, func() { resume() }))
	if err := producer.wait(); !errors.Is(err, gpu.ErrFault) || !strings.Contains(err.Error(), "a kernel faulted") {
		t.Errorf("got %v", err)
	}
}

// These links do not use the GPU, so nothing but the frame's event can tell them of the fault.
func TestAFrameWhoseKernelHasAlreadyFaultedIsNeverDelivered(t *testing.T) {
	for _, name := range []string{"shared", "shared beside a copy", "pinned", "pinned and shared"} {
		t.Run(name, func(t *testing.T) {
			s, device := newSite(t), cudatest.Install(t).Device(t)
			memory, r := device.Pinned(), route{sharedRing, gpu.Host}
			switch name {
			case "shared", "shared beside a copy":
				memory, r.memory = device.Memory(), device.Memory()
			case "pinned":
				r.link = "local"
			}
			_, consumer := s.subscribe("s", r.options(), pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
				t.Error("the frame was delivered")
				return errors.ErrUnsupported
			}))
			store, consumers := cudatest.Load(t, device, "test_store"), 1
			if name == "shared beside a copy" { // whose link takes unfinished frames, so that Publish does too
				s.subscribe("s", route{"local", gpu.Host}.options(), stored(t, func() { t.Error("the frame was copied") }))
				consumers++
			}
			_, producer := s.publish("s", pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				stream := testenv.Must(env.Stream(device))
				out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}, Memory: memory}))
				d := testenv.Must(out.Claim(ctx))
				time.Sleep(5 * time.Millisecond)                                 // for Publish to become idle
				_ = stream.Launch(store, gpu.Grid{}, gpu.Int64(0), gpu.Int64(0)) // to a null pointer
				_ = stream.Record().Wait(ctx)
				_ = d.Send(8)
				select { // as a sensor waits for its next frame
				case <-ctx.Done():
				case <-consumer.done:
				}
				return nil
			}), stages.WaitFor(consumers))
			if err := producer.wait(); !errors.Is(err, gpu.ErrFault) {
				t.Errorf("the producer ended with %v", err)
			}
		})
	}
}

func TestPausingWhileAloneDoesNotBlockTheSource(t *testing.T) {
	s, sent := newSite(t), make(chan struct{})
	source := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 8}})
		if err == nil {
			time.Sleep(2 * time.Millisecond) // for Publish to become idle
			err = testenv.Must(out.Claim(ctx)).Send(8)
		}
		close(sent)
		return err
	})
	_, producer := s.publish("s", source, stages.WaitFor(0), stages.PauseWhenAlone())
	<-sent
	subscriber, consumer := s.subscribe("s", nil, pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil }))
	consumer.succeeds()
	if producer.succeeds(); subscriber.Report().Frames != 1 {
		t.Error("the frame did not wait for the consumer")
	}
}
