package gpu

import "github.com/penstock-go/penstock/internal/driver/cuda"

// ErrFault is wrapped by CUDA's sticky errors. After one, every call on that GPU fails until the process
// restarts. The cause is a fault in a kernel, or else the hardware, MPS or a reset. CUDA does not say
// which kernel faulted, but [Stream.Unfinished] narrows it down.
var ErrFault = cuda.ErrSticky

// work is what a stream remembers of the commands before one event.
type work struct {
	kernel  *Kernel    // the first kernel launched
	after   Event      // the event that this kernel had to wait for
	buffers [2]*Buffer // kept alive for a copy to or from Go memory
}

func (s *Stream) noteWork(w work) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.latest.kernel == nil {
		s.latest.kernel = w.kernel
		if w.after.stream != nil {
			s.latest.after = w.after
		}
	}
}

// Unfinished returns the name of the stream's oldest kernel that is not known to have finished, or "".
// If waiting is true, the kernel may not have started: it waits for another stream's unfinished work.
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
