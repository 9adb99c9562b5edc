package flow

import (
	"errors"
	"fmt"
	"time"
)

// The errors with which a Session stops.
var (
	ErrProducerLost = errors.New("the producer was lost")
	ErrNoPeer       = errors.New("timed out")
	ErrNoPath       = errors.New("the requested path is not available")
)

const (
	// noProducerTimeout is how long NATS must report no producer before the consumer gives up. The producer may only be
	// reconnecting to NATS.
	noProducerTimeout = 3 * time.Second
	// maxSetupRetries is how many set-ups in a row may time out before the link is blamed, rather than a slow or frozen
	// process.
	maxSetupRetries = 3
	// minRequestTimeout is the least time that a producer gets to answer, even if the session's timeout is closer.
	minRequestTimeout = 100 * time.Millisecond
	// minRedialTimeout is the least time that a link gets to reconnect, however short the grace period.
	minRedialTimeout = 2 * time.Second
)

var (
	errMoved           = errors.New("the stream moved to a new ring")
	errJoinInterrupted = errors.New("the link failed while this consumer was joining")
)

// An Action is something that a Session asks its caller to do. The caller reports success with the method that is named below,
// and failure with Failed.
type Action int

// The actions.
const (
	Describe Action = iota // ask for the producer's offer: Offered
	OpenRing               // allocate a ring for the newest offer, replacing any other: Done
	Dial                   // join by one link, and probe it: Done or Detoured
	Drain                  // pause the open connection, and wait for its frames in flight: Done
	Ready                  // ask for frames on the new connection: Done
	Receive                // take frames: MustMove, StartTrial or Ended
	Stop
)

// A Step is the next thing for the caller to do.
type Step struct {
	Do Action
	// Subscription changes when the consumer needs a new member id and new counts. It is 0 until there is an offer. It survives
	// failed joins, because a producer may have admitted a consumer that never got the reply.
	Subscription int
	// OnLink says to keep the current connection open, and to send requests over it instead of NATS. Without OnLink, Describe
	// and Stop close the connection first.
	OnLink bool
	// Trial marks the steps that try a better path. They must give way if Receive would have ended, except for Drain and Ready.
	// Ready keeps the drained connection open until it has its answer.
	Trial bool
	After time.Duration // how long to wait first

	// Within is 0 for no limit. Describe: the time left until the timeout. Dial: when to report LinkOutage, if a later link
	// could be used.
	Within     time.Duration
	TrialAfter time.Duration // Receive: when to call StartTrial, or 0 for never
	Link       int           // Dial: the link's index in order of preference
	RetrySetup bool          // Dial: if the set-up times out, the same link will be retried
	Resume     bool          // Ready: as in a Request
	Err        error         // Stop: nil for a clean end

	Waiting   bool  // the consumer is waiting for a producer, not just reconnecting
	Warn      error // an error to log as a warning, or nil
	Uncounted bool  // the consumer continues after a gap of unknown size
}

// A Failure says how an action went wrong.
type Failure int

// The failures.
const (
	Unanswered   Failure = iota // no reply came, or the connection that carried the request broke
	NoProducer                  // NATS reports that the stream has no producer
	LinkUnusable                // this link cannot work, but another may
	LinkOutage                  // like LinkUnusable, but it may work later
	SetupExpired                // one end was too slow to finish joining
	LinkBroken                  // while receiving
	TryAgain                    // the producer is busy, or its offer has changed
	StreamEnding                // ErrEnding
	WasEvicted                  // ErrEvicted
	Refused                     // retrying will not help
)

// An Offer is the part of the producer's offer that a Session needs.
type Offer struct {
	Epoch uint64
	Ring  uint32
	Grace time.Duration
}

// SessionConfig is a consumer's settings.
type SessionConfig struct {
	Stream  string
	Follow  bool
	Timeout time.Duration // how long to wait for a producer; 0 for no limit
	// Unfenced has an entry for each link, in order of preference. It is true if the producer may still write to the ring after
	// the consumer has closed that link.
	Unfenced []bool
}

// A Session controls one consumer from start to end, across all of its producers and connections. The caller performs one Step
// at a time, and reports the result to get the next.
type Session struct {
	config        SessionConfig
	step          Step
	stepStart     time.Duration // when step was due; timeouts are judged at this time, so a consumer that was frozen tries once more
	attempt       int
	waitingSince  time.Duration // when it was last left without a producer
	endedEpoch    uint64        // the producer run that this consumer has finished with
	leaving       bool
	subscriptions int // how many it has started
	membership
}

// A membership is a Session's state for one producer.
type membership struct {
	number    int
	offer     Offer
	readySent bool
	admitted  bool
	ending    Ending // if END has been seen
	reason    string

	unfenced      bool  // a producer may still write to the ring
	expiredSetups int   // in a row
	noLink        error // why no link worked at the first join; fatal, unless the producer has since gone or changed

	cause       error         // why the last connection ended
	connectedAt time.Duration // when the last connection began
	lastSeen    time.Duration // the last time at which NATS did not report the producer as absent
	pastGrace   bool          // the producer counts as lost, and only Follow keeps the consumer trying

	trials trials
}

// NewSession returns a session, and its first step.
func NewSession(now time.Duration, config SessionConfig) (*Session, Step) {
	s := &Session{config: config, waitingSince: now}
	return s, s.issue(now, Step{Do: Describe})
}

func (s *Session) issue(now time.Duration, step Step) Step {
	switch {
	case !s.leaving || step.Do == Receive || step.Do == Stop:
	case step.Do == Ready && step.Trial: // the paused connection could not bring the frames that come before END
	case step.OnLink:
		step = Step{Do: Receive, OnLink: true} // to send the leave flag on the old connection
	default:
		step = Step{Do: Stop}
	}
	if limit := s.timeout(); step.Do == Describe && !step.Trial && limit > 0 {
		step.Within = max(s.waitingSince+limit-now-step.After, minRequestTimeout)
	}
	step.Subscription, step.Waiting = s.number, !s.admitted || s.pastGrace
	s.step, s.stepStart = step, now+step.After
	return step
}

// timeout returns how long the consumer may wait for a producer, or 0 for no limit. After admission, only the grace period
// applies, unless Follow is set.
func (s *Session) timeout() time.Duration {
	switch {
	case s.config.Timeout == 0 || s.admitted && !s.config.Follow:
		return 0
	case s.admitted:
		return max(s.config.Timeout, s.offer.Grace)
	}
	return s.config.Timeout
}

// Leave tells the session that the consumer wants no more frames. It will not join again.
func (s *Session) Leave() { s.leaving = true }

// RingUnfenced tells the session that a connection could not be closed, so the producer may still write to the ring.
func (s *Session) RingUnfenced() { s.unfenced = true }

// Offered reports the result of Describe.
func (s *Session) Offered(now time.Duration, o Offer) Step {
	s.lastSeen = now
	var warn error
	switch {
	case s.step.Trial && o.Ring != s.offer.Ring:
		return s.receive(now)
	case s.step.Trial:
		return s.tryLink(now, 0)
	case o.Epoch == s.endedEpoch && s.endedEpoch != 0: // the old producer is still waiting for slower consumers
		s.waitingSince = now
		return s.retry(now, Step{})
	case s.number != 0 && o.Epoch != s.offer.Epoch:
		if warn = s.lostError("another producer has taken its place"); s.admitted && !s.config.Follow {
			return s.issue(now, Step{Do: Stop, Err: warn})
		}
		fallthrough
	case s.number == 0:
		s.subscriptions++
		s.membership, s.waitingSince = membership{number: s.subscriptions, offer: o, lastSeen: now}, now
		return s.issue(now, Step{Do: OpenRing, Warn: warn})
	case s.noLink != nil && o.Ring == s.offer.Ring:
		return s.issue(now, Step{Do: Stop, Err: s.noLink})
	case s.unfenced || o.Ring != s.offer.Ring:
		s.offer, s.noLink = o, nil
		return s.issue(now, Step{Do: OpenRing, OnLink: s.step.OnLink})
	}
	return s.dial(now, 0)
}

func (s *Session) dial(now time.Duration, link int) Step {
	step := Step{Do: Dial, Link: link, RetrySetup: s.expiredSetups < maxSetupRetries, OnLink: s.step.OnLink}
	if s.admitted && !step.OnLink && !s.config.Unfenced[link] {
		// The grace period is running out. A link that was only slow is not lost, as a trial will find it.
		step.Within = max(s.offer.Grace/3, minRedialTimeout)
	}
	return s.issue(now, step)
}

// Done reports that OpenRing, Dial, Drain or Ready has succeeded.
func (s *Session) Done(now time.Duration) Step {
	switch s.step.Do {
	case OpenRing: // the time that the consumer's stages took to open does not count toward timeouts
		s.unfenced, s.waitingSince, s.lastSeen = false, s.waitingSince+now-s.stepStart, now
		return s.dial(now, 0)
	case Drain:
		return s.issue(now, Step{Do: Ready, Resume: true, OnLink: true, Trial: true})
	case Dial:
		s.trials.noteConnected(s.step.Link)
		if s.step.Trial {
			return s.issue(now, Step{Do: Drain, OnLink: true, Trial: true})
		}
		s.expiredSetups, s.readySent, s.unfenced = 0, true, s.config.Unfenced[s.step.Link]
		return s.issue(now, Step{Do: Ready, Resume: s.admitted, OnLink: s.step.OnLink})
	}
	s.admitted, s.pastGrace, s.connectedAt = true, false, now
	return s.receive(now)
}

// SawFrames tells the session that frames have arrived. That proves admission, even if the reply to Ready is lost.
func (s *Session) SawFrames(now time.Duration) {
	if !s.admitted {
		s.admitted, s.cause, s.waitingSince, s.stepStart = true, errJoinInterrupted, now, now
	}
}

// SawEnd tells the session that END has arrived. From then on, losing the connection is not an error.
func (s *Session) SawEnd(ending Ending, reason string) { s.ending, s.reason = ending, reason }

// MustMove ends Receive when the producer has a new ring. The consumer joins the new ring over its old connection.
func (s *Session) MustMove(now time.Duration) Step {
	s.cause, s.waitingSince, s.lastSeen, s.attempt = errMoved, now, now, 0
	return s.issue(now, Step{Do: Describe, OnLink: true})
}

// Ended ends Receive after END has been acknowledged.
func (s *Session) Ended(now time.Duration) Step {
	err := s.lostError("")
	if !s.config.Follow || s.leaving {
		return s.issue(now, Step{Do: Stop, Err: err})
	}
	s.endedEpoch = s.offer.Epoch
	return s.startOver(now, Step{Warn: err})
}

func (s *Session) startOver(now time.Duration, step Step) Step {
	s.membership, s.waitingSince, s.attempt = membership{}, now, 0
	return s.issue(now, step)
}

// lostError returns the error for a producer that is gone. It is nil if the stream had finished, or if the consumer was never
// admitted.
func (s *Session) lostError(why string) error {
	switch {
	case s.ending == Failed:
		return fmt.Errorf("%w: it failed: %s", ErrProducerLost, s.reason)
	case s.ending == Finished || !s.admitted:
		return nil
	}
	return fmt.Errorf("%w: %w, and %s", ErrProducerLost, s.cause, why)
}

// Failed reports the failure of any action. OpenRing can fail only in a request, if it maps the producer's ring.
func (s *Session) Failed(now time.Duration, failure Failure, err error) Step {
	if failure != NoProducer {
		s.lastSeen = now
	}
	switch {
	case !s.step.Trial:
	case s.step.Do == Describe || s.step.Do == Dial:
		return s.trialFailed(now, failure)
	case s.step.Do == Drain || failure != WasEvicted: // the old connection is paused, so only a new one can go on
		failure = LinkBroken
	}
	s.unfenced = s.unfenced || s.step.Do == OpenRing // so that it is done again
	var next Step
	switch failure {
	case LinkBroken:
		s.trials.noteBroken(now - s.connectedAt)
		s.cause, s.waitingSince, s.stepStart, next.Warn = err, now, now, err
		if now-s.connectedAt > time.Second {
			s.attempt = 0
		}
	case SetupExpired:
		if s.step.RetrySetup {
			s.expiredSetups++
			s.unfenced = s.unfenced || s.config.Unfenced[s.step.Link] // a late probe write could overwrite the next one
			next.OnLink = s.step.OnLink
			break
		}
		fallthrough
	case LinkUnusable, LinkOutage:
		s.noteUnusable(failure)
		if link := s.step.Link + 1; link < len(s.config.Unfenced) {
			return s.dial(now, link)
		}
		if !s.readySent {
			s.noLink = err
		}
	case TryAgain:
		next.OnLink = s.step.OnLink && s.step.Do != Ready
	case StreamEnding:
		s.endedEpoch = s.offer.Epoch
		return s.startOver(now, Step{})
	case WasEvicted, Refused:
		return s.refused(now, failure, err)
	case Unanswered, NoProducer: // leaving cancels a request, but the old connection can still carry the leave flag
		next.OnLink = s.leaving && s.step.OnLink && s.step.Do != Ready
	}
	if s.admitted && !s.pastGrace {
		if why := s.whyLost(err); why != "" {
			return s.giveUp(now, why, err)
		}
	}
	return s.retry(now, next)
}

func (s *Session) refused(now time.Duration, failure Failure, err error) Step {
	if failure == Refused && !s.admitted {
		return s.issue(now, Step{Do: Stop, Err: fmt.Errorf("the producer refused this consumer: %w", err)})
	}
	if s.ending != Running {
		return s.Ended(now)
	}
	if !s.admitted { // the producer had admitted it, but the reply was lost
		s.admitted, s.cause = true, errJoinInterrupted
	}
	lost := s.lostError(err.Error())
	if !s.config.Follow {
		return s.issue(now, Step{Do: Stop, Err: lost})
	}
	return s.startOver(now, Step{Warn: lost, Uncounted: true})
}

func (s *Session) whyLost(err error) (why string) {
	switch {
	case s.stepStart-s.lastSeen > noProducerTimeout:
		return "it no longer answers on NATS"
	case s.stepStart-s.waitingSince > s.offer.Grace: // the producer would have evicted this consumer by now
		return fmt.Sprintf("it could not be reached again within %v: %v", s.offer.Grace, err)
	}
	return ""
}

// giveUp ends the subscription. With Follow it keeps the subscription, because the same producer may come back.
func (s *Session) giveUp(now time.Duration, why string, err error) Step {
	switch {
	case s.ending != Running:
		return s.Ended(now)
	case s.config.Follow:
		s.pastGrace = true
		return s.retry(now, Step{Warn: s.lostError(why)})
	case !errors.Is(err, ErrNoPath):
		err = s.lostError(why)
	}
	return s.issue(now, Step{Do: Stop, Err: err})
}

// retry asks for the offer again, unless the timeout has passed. The first retry is immediate, and the delay then doubles from
// 10 ms to 160 ms.
func (s *Session) retry(now time.Duration, step Step) Step {
	if limit := s.timeout(); limit > 0 && s.stepStart-s.waitingSince >= limit {
		return s.issue(now, Step{Do: Stop, Err: fmt.Errorf("%w: %s had no producer for %v", ErrNoPeer, s.config.Stream, limit)})
	}
	if s.attempt > 0 {
		step.After = 5 * time.Millisecond << min(s.attempt, 5)
	}
	s.attempt++
	return s.issue(now, step)
}
