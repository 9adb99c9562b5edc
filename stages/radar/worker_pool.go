package radar

import (
	"runtime"
	"sync"

	"github.com/penstock-go/penstock/pipeline"
)

// A workerPool divides the iterations of a loop among goroutines, which run until the stage closes.
type workerPool struct {
	start []chan struct{} // one for each goroutine; the caller of run is worker 0
	done  sync.WaitGroup
	n     int
	body  func(worker, i int)
}

// newWorkerPool returns a pool that is sized for frames of the given number of FFT points.
func newWorkerPool(env *pipeline.Env, points int) *workerPool {
	c := &workerPool{}
	for worker := 1; worker < min(runtime.GOMAXPROCS(0), points>>14, 16); worker++ {
		start := make(chan struct{})
		c.start = append(c.start, start)
		// Env.Go is not used, because its context can end while a frame is still being handled.
		env.Defer(func() error { close(start); return nil })
		go func() {
			for range start {
				c.runShare(worker)
				c.done.Done()
			}
		}()
	}
	return c
}

func (c *workerPool) size() int { return len(c.start) + 1 }

func (c *workerPool) runShare(worker int) {
	for i := c.n * worker / c.size(); i < c.n*(worker+1)/c.size(); i++ {
		c.body(worker, i)
	}
}

// run calls body for each i from 0 to n-1, and returns when all calls have finished.
func (c *workerPool) run(n int, body func(worker, i int)) {
	c.n, c.body = n, body
	c.done.Add(len(c.start))
	for _, start := range c.start {
		start <- struct{}{}
	}
	c.runShare(0)
	c.done.Wait()
}
