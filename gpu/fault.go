package gpu

import "github.com/penstock-go/penstock/internal/driver/cuda"

// ErrFault is wrapped by CUDA's sticky errors, after which every call on that GPU fails in this process.
// The cause is a kernel's fault, or else the hardware, MPS or a reset. CUDA does not say whose kernel
// it was: [Stream.Unfinished] narrows that down.
var ErrFault = cuda.ErrSticky

// work is what a stream remembers of the commands before one event.
type work struct {
	kernel  *Kernel    // the first
	after   Event      // what that had to wait for
	buffers [2]*Buffer // of a copy to or from Go's memory
}

func (s *Stream) note(w work) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.latest.kernel == nil {
		s.latest.kernel = w.kernel
		if w.after.stream != nil {
			s.latest.after = w.after
		}
	}
}

// Unfinished returns the name of the stream's oldest kernel that has not been seen to finish, or "".
// If waiting is true it may not have started, as it follows another stream's unfinished work.
func (s *Stream) Unfinished() (kernel string, waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.pending.Len() + 1 {
		w := s.latest
		if i < s.pending.Len() {
			w = s.pending.At(i).work
		}
		waiting = waiting || w.after.stream != nil && w.after.number > w.after.stream.completed.Load()
		if w.kernel != nil {
			return w.kernel.name, waiting
		}
	}
	return "", false
}
