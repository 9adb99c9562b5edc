package rdma

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
)

// A childSet holds the objects that a parent must close before it closes itself.
type childSet[T interface {
	comparable
	io.Closer
}] struct {
	parent sync.RWMutex // held for reading while the parent's handle is in use
	closed bool

	mu       sync.Mutex
	children map[T]struct{}
}

// whileOpen calls do, and keeps the parent open until it returns.
func (s *childSet[T]) whileOpen(do func() error) error {
	s.parent.RLock()
	defer s.parent.RUnlock()
	if s.closed {
		return ErrClosed
	}
	return do()
}

// add calls create while the parent is open, and adds the new child to the set.
func (s *childSet[T]) add(create func() (T, error)) (child T, err error) {
	err = s.whileOpen(func() error {
		if child, err = create(); err != nil {
			return err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.children == nil {
			s.children = map[T]struct{}{}
		}
		s.children[child] = struct{}{}
		return nil
	})
	return child, err
}

// remove must be the last step of a child's Close, so that closeAll waits for a Close that is in progress.
func (s *childSet[T]) remove(child T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.children, child)
}

func (s *childSet[T]) list() []T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.children))
}

// closeAll closes all the children, and makes later calls of add fail.
func (s *childSet[T]) closeAll() (err error) {
	s.parent.Lock()
	s.closed = true
	s.parent.Unlock()

	for _, child := range s.list() {
		err = errors.Join(err, child.Close())
	}
	return err
}
