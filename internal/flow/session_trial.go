package flow

import "time"

// A consumer whose best path is out of service uses another, and from time to time makes a trial: it joins by the better path
// while its frames keep coming on the other. A trial that fails changes nothing. One that works ends in a handover
// (handover.go):
//
//	Receive → Describe → Dial → Drain → Ready → Receive

const (
	// The wait for a trial doubles with each one, from firstTrial to lastTrial.
	firstTrial = time.Second
	lastTrial  = 30 * time.Second
	// steadyAfter is how long a connection must last for that wait to start again. So a path that passes its probe, and then
	// breaks, disturbs the stream less and less often.
	steadyAfter = time.Minute
)

// trials is what a Session knows about the paths to one producer. A set of links has a bit for each.
type trials struct {
	link    int  // of the newest connection
	worked  uint // the links that have carried a connection
	awaited uint // the links that may offer a better path later
	wait    time.Duration
}

// noteUnusable records why a Dial failed. A link that has worked may work again, whatever its error says: a NIC that is being
// reset looks like no NIC at all.
func (s *Session) noteUnusable(failure Failure) {
	link := s.step.Link
	s.trials.awaited &^= 1 << link
	switch {
	case s.config.Unfenced[link]: // after a failed trial the producer could still write to the ring, which is in use
	case s.step.Trial && link == s.trials.link && failure == LinkUnusable: // it has no better route
	case failure != LinkUnusable || s.trials.worked&(1<<link) != 0:
		s.trials.awaited |= 1 << link
	}
}

// Detoured reports that Dial has succeeded, but that its link has a better route which is out of service.
func (s *Session) Detoured(now time.Duration) Step {
	link := s.step.Link
	step := s.Done(now)
	s.trials.awaited |= 1 << link
	return step
}

// noteConnected records the link that Dial has connected. Only better ones are still awaited.
func (t *trials) noteConnected(link int) {
	t.link, t.worked, t.awaited = link, t.worked|1<<link, t.awaited&(1<<link-1)
}

// noteBroken records the end of a connection that lasted for the given time.
func (t *trials) noteBroken(lasted time.Duration) {
	if lasted >= steadyAfter {
		t.wait = 0
	}
}

// receive goes on with the open connection.
func (s *Session) receive(now time.Duration) Step {
	step := Step{Do: Receive, OnLink: true}
	if s.trials.awaited != 0 && s.ending == Running && !s.leaving {
		step.TrialAfter = max(s.trials.wait, firstTrial)
	}
	return s.issue(now, step)
}

// StartTrial ends Receive once its TrialAfter has passed.
func (s *Session) StartTrial(now time.Duration) Step {
	s.trials.wait = min(2*s.step.TrialAfter, lastTrial)
	return s.issue(now, Step{Do: Describe, OnLink: true, Trial: true})
}

// tryLink dials the best awaited link from the given one on, or else ends the trial.
func (s *Session) tryLink(now time.Duration, link int) Step {
	for ; link <= s.trials.link; link++ {
		if s.trials.awaited&(1<<link) != 0 {
			return s.issue(now, Step{Do: Dial, Link: link, OnLink: true, Trial: true})
		}
	}
	return s.receive(now)
}

// trialFailed handles a failure before the handover. If the open connection is at fault, Receive finds that out.
func (s *Session) trialFailed(now time.Duration, failure Failure) Step {
	if s.step.Do == Dial && (failure == LinkUnusable || failure == LinkOutage || failure == SetupExpired) {
		s.noteUnusable(failure)
		return s.tryLink(now, s.step.Link+1)
	}
	return s.receive(now)
}
