//go:build cgo

package main

import "sync"

// A handleTable gives C a number for each Go value. Numbers are never reused, so a stale handle is detected.
type handleTable[T any] struct {
	mu     sync.Mutex
	last   uint64
	values map[uint64]T
}

func (t *handleTable[T]) add(v T) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = map[uint64]T{}
	}
	t.last++
	t.values[t.last] = v
	return t.last
}

func (t *handleTable[T]) get(n uint64) (v T, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok = t.values[n]
	return v, ok
}

func (t *handleTable[T]) remove(n uint64) (v T, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok = t.values[n]
	delete(t.values, n)
	return v, ok
}
