package pipeline_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func upTo(n int) (all []uint64) {
	for i := range uint64(n) {
		all = append(all, i)
	}
	return all
}

func TestWorkersShareTheWorkAndAreTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, out, start := pipeline.New("p"), &pipelinetest.Recording{}, time.Now()
		node := p.From(&counter{limit: 40}).Then(slowCopy(time.Second, 1)).Workers(4)
		node.To(out)
		if run(t, p); time.Since(start) != 10*time.Second || !slices.Equal(sequences(out), upTo(40)) {
			t.Errorf("it took %v to send %v", time.Since(start), sequences(out))
		}
		var times pipeline.Times
		if node.ReadTimes(&times); times.Workers != 4 || times.Busy != 40*time.Second || times.PerFrame.Max() != time.Second {
			t.Errorf("%d workers were busy for %v, and %v at most for a frame", times.Workers, times.Busy, times.PerFrame.Max())
		}
	})
}

// The first call is the slowest, so the others would take every slot if they could. No draft inherits a number.
func TestWorkersKeepOrderOnARingOfOneSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, out := pipeline.New("p"), &pipelinetest.Recording{}
		p.From(&counter{limit: 20}).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			out, err := env.NewOutput(sized(2, 1))
			return func(_ context.Context, f pipeline.Frame) error {
				time.Sleep(time.Duration(20-f.Sequence()) * time.Second)
				for tile := range byte(10) {
					d, err := out.Claim(env.Context())
					if err != nil {
						return err
					}
					if err := d.Send(copy(d.Data().Bytes(), []byte{byte(f.Sequence()), tile})); err != nil {
						return err
					}
				}
				return out.Flush(env.Context())
			}, err
		})).Workers(8).To(out)
		if run(t, p); len(out.Frames) != 200 {
			t.Fatalf("%d frames", len(out.Frames))
		}
		for i, f := range out.Frames {
			if f.Sequence != uint64(i) || int(f.Data[0]) != i/10 || int(f.Data[1]) != i%10 {
				t.Fatalf("frame %d is %+v", i, f)
			}
		}
	})
}

func TestWorkersSendNothingFromAfterAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, out, broken := pipeline.New("p"), &pipelinetest.Recording{}, errors.New("broken")
		source := p.From(&counter{limit: 50})
		source.Then(mapper(func(f pipeline.Frame) ([]byte, error) {
			switch f.Sequence() {
			case 8:
				time.Sleep(2 * time.Second) // it ends after the failure, but comes before it
			case 9:
				time.Sleep(time.Second)
				return nil, broken
			}
			return nil, nil
		})).Workers(4).To(out)
		if err := p.Run(t.Context()); !errors.Is(err, broken) || !slices.Equal(sequences(out), upTo(9)) {
			t.Errorf("%v, after %v", err, sequences(out))
		}
		if stats := source.Stats(); stats.Frames != 9 || stats.DroppedLater["abandoned"] != 41 {
			t.Errorf("%+v", stats)
		}
	})
}

// Each worker's copies are delayed on a stream of its own, and the rings are small, so a wrong order of events shows.
func TestWorkersOnAGPU(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		delay, streams := cudatest.Delay(t, d), map[*gpu.Stream]bool{}
		p, out, preview := pipeline.New("p"), &pipelinetest.Recording{}, &pipelinetest.Recording{}
		var payloads [][]byte
		for i := range 40 {
			payloads = append(payloads, fmt.Appendf(nil, "frame %02d", i))
		}
		in := pipelinetest.Feed(pipeline.Format{}, payloads...)
		in.Memory, in.Slots = d.Memory(), 6
		slowly := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			stream, err := env.Stream(d)
			if err != nil {
				return nil, err
			}
			if env.Workers() > 1 {
				streams[stream] = true
			}
			out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format, Memory: d.Memory(), Slots: 2})
			return func(ctx context.Context, f pipeline.Frame) error {
				draft, err := out.Claim(ctx)
				if err != nil {
					return err
				}
				if f.Sequence()%3 == 0 {
					delay(stream)
				}
				return errors.Join(stream.Copy(draft.Data(), f.Data()), draft.Send(f.Data().Len()))
			}, err
		})
		source := p.From(in)
		source.Then(slowly).Workers(4).To(out)
		source.Then(slowly).Lossy(1).To(preview)
		if run(t, p); len(streams) != 4 || !slices.EqualFunc(out.Payloads(), payloads, slices.Equal) {
			t.Errorf("%d streams made %q", len(streams), out.Payloads())
		}
		for _, f := range preview.Frames {
			if !slices.Equal(f.Data, payloads[f.Sequence]) {
				t.Errorf("the lossy branch got %q as frame %d", f.Data, f.Sequence)
			}
		}
	})
}

// BenchmarkWorkers hashes frames, for about a millisecond each, with one worker and with eight, in turns. It does the
// same with bare goroutines that keep no order, to show how far the machine itself scales.
func BenchmarkWorkers(b *testing.B) {
	const workers, frames = 8, 200 // frames for each worker
	if runtime.GOMAXPROCS(0) < workers {
		b.Skipf("it needs %d cores", workers)
	}
	block := make([]byte, 64<<10)
	work := func() []byte {
		hash := sha256.New()
		for range 24 {
			hash.Write(block)
		}
		return hash.Sum(nil)
	}
	staged := func(n int) {
		p, next := pipeline.New("workers"), uint64(0)
		p.From(&counter{limit: frames * n}).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			out, err := env.NewOutput(sized(sha256.Size, 0))
			return func(ctx context.Context, _ pipeline.Frame) error {
				d, err := out.Claim(ctx)
				if err != nil {
					return err
				}
				return d.Send(copy(d.Data().Bytes(), work()))
			}, err
		})).Workers(n).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if next++; f.Sequence() != next-1 {
				return fmt.Errorf("frame %d came in place of %d", f.Sequence(), next-1)
			}
			return nil
		}))
		if err := p.Run(b.Context()); err != nil || next != uint64(frames*n) {
			b.Fatal(next, err)
		}
	}
	bare := func(n int) {
		var left atomic.Int64
		var wg sync.WaitGroup
		left.Store(int64(frames * n))
		for range n {
			wg.Go(func() {
				for left.Add(-1) >= 0 {
					work()
				}
			})
		}
		wg.Wait()
	}
	var took [4]time.Duration
	for b.Loop() {
		for i, run := range []func(int){staged, staged, bare, bare} {
			start := time.Now()
			run([]int{1, workers}[i%2])
			took[i] += time.Since(start)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(took[0].Microseconds())/float64(b.N*frames), "µs/frame")
	b.ReportMetric(workers*float64(took[0])/float64(took[1]), "speed-up")
	b.ReportMetric(workers*float64(took[2])/float64(took[3]), "bare-speed-up")
}

// uneven is slow on one frame in sixteen, so that the results of later calls fill the spare slots.
var uneven = mapper(func(f pipeline.Frame) ([]byte, error) {
	if f.Sequence()%16 == 15 {
		time.Sleep(time.Second)
	}
	return nil, nil
})

func TestLaterStagesCannotCountOnTheWorkersSpareSlots(t *testing.T) {
	t.Run("a stuck lossy stage", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			p, release := pipeline.New("p"), make(chan struct{})
			results := p.From(&counter{limit: 100}).Then(uneven).Workers(8).Slots(8)
			results.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { <-release; return nil })).Lossy(100)
			var got int
			results.To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
				select {
				case <-release:
				default:
					got++
				}
				return nil
			}))
			time.AfterFunc(time.Hour, func() { close(release) })
			if run(t, p); got != 100 {
				t.Errorf("the main path got %d of 100 frames while it was stuck", got)
			}
		})
	})
	for _, extra := range []int{-1, 0} {
		t.Run(fmt.Sprint("a window of Input.Slots", extra), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, w := pipeline.New("p"), &window{}
				w.setUp = func(env *pipeline.Env, releaseAll func() error) {
					w.size = env.Inputs()[0].Slots + extra
					env.Defer(releaseAll)
				}
				p.From(&counter{limit: 100}).Then(uneven).Workers(4).Slots(8).To(w)
				if err := p.Run(t.Context()); (extra == 0) != errors.Is(err, pipeline.ErrSlotsHeld) || extra < 0 && err != nil {
					t.Errorf("with a window of %d: %v", w.size, err)
				}
			})
		})
	}
}

// What an idle worker's goroutine sends waits behind the newest call, so it must not take the oldest call's slots.
func TestAWorkersGoroutineLeavesSlotsForTheOldestCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("p")
		p.From(&counter{limit: 2}).Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			out, err := env.NewOutput(sized(1, 4))
			env.Go(func(ctx context.Context) (err error) {
				for err == nil {
					time.Sleep(time.Second)
					err = sendFilled(ctx, out)
				}
				return err
			})
			return func(ctx context.Context, f pipeline.Frame) error {
				if f.Sequence() == 0 {
					time.Sleep(time.Minute)
				}
				return sendFilled(ctx, out)
			}, err
		})).Workers(2).To(ignore)
		run(t, p)
	})
}
