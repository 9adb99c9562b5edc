package stagekit

import "sync"

// Workers divides the iterations of a loop among goroutines, without allocating. It is not safe for concurrent use.
type Workers struct {
	shares []func() // one for each worker
	done   sync.WaitGroup
	n      int
	body   func(worker, i int)
}

// NewWorkers returns count workers, which must be at least one. They hold no goroutines between runs.
func NewWorkers(count int) *Workers {
	w := &Workers{}
	for worker := range count {
		w.shares = append(w.shares, func() {
			defer w.done.Done()
			for i := w.n * worker / count; i < w.n*(worker+1)/count; i++ {
				w.body(worker, i)
			}
		})
	}
	return w
}

// Run calls body for each i from 0 to n-1, and returns when all calls have finished. The caller is worker 0.
func (w *Workers) Run(n int, body func(worker, i int)) {
	w.n, w.body = n, body
	w.done.Add(len(w.shares))
	for _, share := range w.shares[1:] {
		go share()
	}
	w.shares[0]()
	w.done.Wait()
}
