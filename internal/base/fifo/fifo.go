// Package fifo is a queue that allocates only when it grows.
package fifo

// A Queue is a first-in, first-out list. The zero Queue is empty. It is not safe for concurrent use.
type Queue[T any] struct {
	items   []T // its length is a power of two
	head, n int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// At returns a pointer to item i, where 0 is the oldest. The pointer is valid until the next Push.
func (q *Queue[T]) At(i int) *T {
	if uint(i) >= uint(q.n) {
		panic("fifo: index out of range")
	}
	return &q.items[(q.head+i)&(len(q.items)-1)]
}

// Push adds the newest item.
func (q *Queue[T]) Push(v T) {
	if q.n == len(q.items) {
		grown := make([]T, max(2*q.n, 4))
		copy(grown[copy(grown, q.items[q.head:]):], q.items[:q.head])
		q.items, q.head = grown, 0
	}
	q.items[(q.head+q.n)&(len(q.items)-1)] = v
	q.n++
}

// Pop removes and returns the oldest item.
func (q *Queue[T]) Pop() T {
	p := q.At(0)
	v := *p
	var zero T
	*p = zero
	q.head = (q.head + 1) & (len(q.items) - 1)
	q.n--
	return v
}
