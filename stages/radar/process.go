package radar

import (
	"fmt"
	"math"
	"runtime"
	"sync"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A Window weighs samples before a transform. All are symmetric; one of two points or fewer is flat.
type Window string

// The windows.
const (
	Hann        Window = "hann"
	Hamming     Window = "hamming"
	Blackman    Window = "blackman"
	Rectangular Window = "rectangular"
)

func (w Window) weights(n int) ([]float32, error) {
	a, ok := map[Window][3]float64{Hann: {0.5, 0.5}, Hamming: {0.54, 0.46}, Blackman: {0.42, 0.5, 0.08}, Rectangular: {1}}[w]
	if !ok {
		return nil, fmt.Errorf("there is no window %.40q: choose hann, hamming, blackman or rectangular", w)
	}
	weights := make([]float32, n)
	for i := range weights {
		weights[i] = 1
		if n > 2 {
			x := 2 * math.Pi * float64(i) / float64(n-1)
			weights[i] = float32(a[0] - a[1]*math.Cos(x) + a[2]*math.Cos(2*x))
		}
	}
	return weights, nil
}

// A TransformOption configures [RangeDoppler] or [Spectrum].
type TransformOption func(*transformConfig)

type transformConfig struct {
	window  Window
	clutter bool
}

// Windowed replaces the Hann window.
func Windowed(w Window) TransformOption { return func(c *transformConfig) { c.window = w } }

// RemoveClutter makes [RangeDoppler] subtract from each sample its mean over the frame's loops, which
// removes everything that stands still.
func RemoveClutter() TransformOption { return func(c *transformConfig) { c.clutter = true } }

// handlerFor makes the stage's output beside its input and no deeper, and returns the handler that fills it.
func handlerFor(env *pipeline.Env, format pipeline.Format, inputBytes int, compute stagekit.Step) (pipeline.Handler, error) {
	in := env.Inputs()[0]
	format.Rate, format.Clock = in.Format.Rate, in.Format.Clock
	format, err := format.Complete()
	if err != nil {
		return nil, err
	}
	usual, _ := gpuring.NewLayout(0, format.Size) // the size has just been checked
	output := pipeline.OutputConfig{Format: format, Memory: in.Memory, Slots: min(max(in.Slots, 2), usual.Slots)}
	return stagekit.Transform(env, output, inputBytes, compute)
}

// onlyInput returns the stage's input, which must be of the given kind.
func onlyInput(env *pipeline.Env, kind, need string) (pipeline.Input, error) {
	in, err := stagekit.SoleInput(env)
	if err == nil && in.Format.Kind != kind {
		err = in.Mismatch(need)
	}
	return in, err
}

// A crew shares the iterations of a loop among goroutines that last as long as the stage.
type crew struct {
	start []chan struct{} // one for each goroutine; the caller of run is worker 0
	done  sync.WaitGroup
	n     int
	body  func(worker, i int)
}

// newCrew returns a crew of a size that suits that many points of work a frame.
func newCrew(env *pipeline.Env, points int) *crew {
	c := &crew{}
	for worker := 1; worker < min(runtime.GOMAXPROCS(0), points>>14, 16); worker++ {
		start := make(chan struct{})
		c.start = append(c.start, start)
		// Not Env.Go: its context can end while a frame is still being handled.
		env.Defer(func() error { close(start); return nil })
		go func() {
			for range start {
				c.share(worker)
				c.done.Done()
			}
		}()
	}
	return c
}

func (c *crew) size() int { return len(c.start) + 1 }

func (c *crew) share(worker int) {
	for i := c.n * worker / c.size(); i < c.n*(worker+1)/c.size(); i++ {
		c.body(worker, i)
	}
}

// run calls body for each i below n, and waits.
func (c *crew) run(n int, body func(worker, i int)) {
	c.n, c.body = n, body
	c.done.Add(len(c.start))
	for _, start := range c.start {
		start <- struct{}{}
	}
	c.share(0)
	c.done.Wait()
}
