package rdma

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
)

// A family is the children that a parent must close before itself.
type family[T interface {
	comparable
	io.Closer
}] struct {
	life   sync.RWMutex // held for reading while the parent's handle is in use
	closed bool

	mu       sync.Mutex
	children map[T]struct{}
}

// whileOpen runs f, and keeps the parent open until it returns.
func (f *family[T]) whileOpen(do func() error) error {
	f.life.RLock()
	defer f.life.RUnlock()
	if f.closed {
		return ErrClosed
	}
	return do()
}

// add adopts the child that create makes.
func (f *family[T]) add(create func() (T, error)) (child T, err error) {
	err = f.whileOpen(func() error {
		if child, err = create(); err != nil {
			return err
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.children == nil {
			f.children = map[T]struct{}{}
		}
		f.children[child] = struct{}{}
		return nil
	})
	return child, err
}

// remove is the last step of a child's Close, so that closeAll waits for one that is under way.
func (f *family[T]) remove(child T) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.children, child)
}

// closeAll refuses new children and closes the rest.
func (f *family[T]) closeAll() (err error) {
	f.life.Lock()
	f.closed = true
	f.life.Unlock()

	f.mu.Lock()
	children := slices.Collect(maps.Keys(f.children))
	f.mu.Unlock()
	for _, child := range children {
		err = errors.Join(err, child.Close())
	}
	return err
}

// closeOnce makes every call of a Close wait for the first, and return its result.
type closeOnce struct {
	once sync.Once
	err  error
}

func (c *closeOnce) do(f func() error) error {
	c.once.Do(func() { c.err = f() })
	return c.err
}
