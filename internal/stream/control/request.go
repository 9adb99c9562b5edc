package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
)

// The ways in which a request goes unanswered. Both wrap ErrUnanswered.
var (
	ErrUnanswered = errors.New("no answer over NATS")
	ErrNobody     = fmt.Errorf("%w: the stream has no producer", ErrUnanswered)
)

// Request asks the stream's producer. A no is returned as a *Refusal.
func (s Stream) Request(ctx context.Context, timeout time.Duration, verb string, request, reply Message) error {
	return s.Repeat(ctx, timeout, timeout, verb, request, reply)
}

// Repeat is Request, but asks again at each interval. It takes the first answer to any of the questions.
func (s Stream) Repeat(ctx context.Context, timeout, interval time.Duration, verb string, request, reply Message) error {
	data, err := encode(request)
	if err != nil {
		return err
	}
	inbox := s.Subject(verbReply) + "." + rand.Text()
	sub, err := s.subscribed(s.conn().SubscribeSync(inbox))
	if err != nil {
		return err
	}
	defer func() { _ = sub.Unsubscribe() }() // it fails only if the connection is closed
	var answer *nats.Msg
	for left := timeout; ; left -= interval {
		if err = s.conn().PublishRequest(s.Subject(verb), inbox, data); err == nil {
			answer, err = nextAnswer(ctx, sub, min(interval, left))
		}
		if left <= interval || ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
			break
		}
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, nats.ErrNoResponders):
		return ErrNobody
	case errors.Is(err, nats.ErrMaxPayload):
		return s.tooLarge("the "+verb+" request", len(data))
	case err != nil:
		if fault := s.Fault(); fault != nil {
			return fault
		}
		return fmt.Errorf("%w to %s within %v", ErrUnanswered, verb, timeout)
	}
	if err := Decode(answer.Data, reply); err != nil {
		return fmt.Errorf("the producer's answer to %s: %w", verb, err)
	}
	if refusal := reply.header().Refusal; refusal != nil {
		return refusal
	}
	return nil
}

// nextAnswer skips replies that are not Penstock's. A JetStream stream, for one, acknowledges every request that
// it captures.
func nextAnswer(ctx context.Context, inbox *nats.Subscription, timeout time.Duration) (*nats.Msg, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for {
		m, err := inbox.NextMsgWithContext(ctx)
		if err != nil {
			return nil, err
		}
		if _, err := VersionOf(m.Data); err == nil {
			return m, nil
		}
	}
}
