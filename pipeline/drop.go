package pipeline

// SourceOverrun is the cause, for [Env.Drop], of a frame for which a live source had no free slot.
const SourceOverrun = "source_overrun"

// The causes under which the runtime itself drops frames.
const (
	causeAbandoned = "abandoned"  // the stage had failed, or the pipeline was cancelled
	causeNotJoined = "not_joined" // another input of a join never got a format
)

// Drop counts n frames that the stage did not pass on. The cause is a short, fixed word such as "filtered". A source
// calls it before sending the frame that follows the gap, so that consumers learn where the gap is. Other stages
// should use [Env.DropFrame], because Drop can tell which source the frames came from only if there is just one.
func (e *Env) Drop(cause string, n int) {
	if n < 1 {
		return
	}
	s := e.stage
	s.countDrops(cause, n)
	if s.source != nil {
		s.noteLoss(cause, n)
	} else if len(s.sources) == 1 {
		s.sources[0].dropUnseen(cause, uint64(n))
	}
	s.traceUnseenDrops(cause, n)
}

// DropFrame is [Env.Drop] for a frame that the stage has not yet released. The drop is counted against each source
// that the frame was made from, and the frame's trace ends with the cause. It may be called for a retained frame
// after the stage has closed.
func (e *Env) DropFrame(f Frame, cause string) {
	if h := f.live(); h != e.stage.failedOn.Load() {
		e.stage.dropFrame(h, cause)
	}
}

// Drop discards a draft that holds the only copy of some frames, such as an unfinished batch. It counts the frame
// that the draft inherits from, and each linked frame, as [Env.DropFrame] does.
func (d Draft) Drop(cause string) {
	h, s := d.header(), d.output.env.stage
	s.countDrops(cause, 1+len(h.linked))
	h.chargeDrop(cause)
	s.traceFrameDrop(h, cause)
	d.Discard()
}

func (s *stage) dropFrame(h *header, cause string) {
	s.countDrops(cause, 1)
	h.chargeDrop(cause)
	s.traceFrameDrop(h, cause)
}

func (h *header) chargeDrop(cause string) {
	h.source.drop(cause)
	for _, f := range h.linked {
		f.drop(cause)
	}
}

// dropUnhandled drops and releases a frame that the handler will never see.
func (s *stage) dropUnhandled(f Frame, cause string) {
	s.dropFrame(f.header, cause)
	s.arrive(f)
	f.Release(nil)
}

// arrive counts a frame in its source's ledger, if this is the first stage after that source.
func (s *stage) arrive(f Frame) {
	if l := s.firstOf[f.input]; l != nil {
		l.arrive(f.header.source)
	}
}

func (s *stage) countDrops(cause string, n int) {
	s.pipeline.mu.Lock()
	defer s.pipeline.mu.Unlock()
	s.drops[cause] += uint64(n)
}

// Dropped returns how many frames the stages have dropped so far, by cause. It does not include frames that a stream
// dropped between its ends, which are in the reports of Publish and Subscribe. It may be called from any goroutine.
func (p *Pipeline) Dropped() map[string]uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	sum := map[string]uint64{}
	for _, s := range p.stages {
		for cause, n := range s.drops {
			sum[cause] += n
		}
	}
	return sum
}
