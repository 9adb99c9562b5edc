package pipeline

// Stats is a snapshot of a stage's counts.
type Stats struct {
	// Waiting is how many calls of [Output.Claim] are waiting for a free slot now.
	Waiting int
	// Rate is the frames a second that the stage's newest format states, or 0.
	Rate float64
	// Frames counts a source's frames that reached the next stage, less those that were dropped afterwards.
	Frames uint64
}

// Stats returns the stage's own counts so far.
func (e *Env) Stats() Stats {
	s := e.stage
	stats := Stats{Waiting: int(s.probe.Waiting.Load()), Rate: s.statedRate()}
	if s.ledger != nil {
		stats.Frames = s.ledger.outcome().Frames
	}
	return stats
}

// Paced reports whether the stage is paced, by [Node.Pace] or [Node.PaceByFormat].
func (e *Env) Paced() bool { return e.stage.pacer != nil }

// Live reports whether [Node.Live] was called on the stage, so that a draft may be scratch memory outside its ring.
func (e *Env) Live() bool { return e.stage.probe.Live }
