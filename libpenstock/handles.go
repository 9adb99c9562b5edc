//go:build cgo

package main

import "sync"

// A table gives out numbers for values. Unlike a pointer, a number that is spent can be told from one that is not.
type table[T any] struct {
	mu     sync.Mutex
	last   uint64
	values map[uint64]T
}

func (t *table[T]) add(v T) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = map[uint64]T{}
	}
	t.last++
	t.values[t.last] = v
	return t.last
}

func (t *table[T]) get(n uint64) (v T, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok = t.values[n]
	return v, ok
}

func (t *table[T]) remove(n uint64) (v T, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok = t.values[n]
	delete(t.values, n)
	return v, ok
}
