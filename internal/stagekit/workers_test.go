package stagekit

import (
	"slices"
	"testing"
)

func TestWorkersRunEachIterationOnce(t *testing.T) {
	for _, count := range []int{1, 3, 16} {
		w := NewWorkers(count)
		for _, n := range []int{0, 1, 2, 100} {
			calls, perWorker := make([]int, n), make([]int, count)
			w.Run(n, func(worker, i int) {
				calls[i]++
				perWorker[worker]++
			})
			if !slices.Equal(calls, slices.Repeat([]int{1}, n)) || slices.Max(perWorker)-slices.Min(perWorker) > 1 {
				t.Errorf("%d workers made the calls %v, in shares of %v", count, calls, perWorker)
			}
		}
	}
}
