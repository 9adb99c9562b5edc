package stream

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/stream/control"
)

const announceEvery = 2 * time.Second

// checkName refuses to be the second producer of a stream.
func (s *producerSession) checkName(ctx context.Context) error {
	var other control.Offer
	err := s.stream.Request(ctx, 500*time.Millisecond, control.VerbDescribe, &control.Header{}, &other)
	if err == nil {
		return s.nameTaken(other.Producer)
	}
	if errors.Is(err, control.ErrUnanswered) {
		return nil
	}
	return err
}

func (s *producerSession) nameTaken(by control.Process) error {
	return fmt.Errorf("the stream %s already has a producer, %v: stop that one, or choose another name", s.stream.Name, by)
}

// announceLoop announces the stream regularly, so that two producers with the same name find each other even if they
// started together, or while NATS was partitioned. It also fails the session if its NATS connection has failed for
// good.
func (s *producerSession) announceLoop() {
	ticker := time.NewTicker(announceEvery)
	defer ticker.Stop()
	for {
		if s.stream.IsConnected() {
			_ = s.stream.Publish(control.VerbAnnounce, s.announcement()) // it is repeated
		}
		select {
		case <-ticker.C:
		case <-s.ctx.Done():
			return
		}
		if err := s.stream.Fault(); err != nil {
			s.fail(err)
		}
	}
}

func (s *producerSession) announcement() *control.Announce {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &control.Announce{Header: control.Header{Epoch: s.epoch}, Producer: control.Self(), Started: s.started.Round(0), Consumers: s.flow.Consumers()}
}

func (s *producerSession) onAnnounce(m *nats.Msg) {
	var other control.Announce
	if control.Decode(m.Data, &other) != nil || other.Epoch == s.epoch {
		return
	}
	switch mine := s.announcement(); {
	case mine.Yields(&other):
		s.fail(s.nameTaken(other.Producer))
	case other.Yields(mine):
		_ = s.stream.Publish(control.VerbAnnounce, mine)
	default:
		s.logRefusal(other.Producer.String(), errors.New("it is a second producer of this stream, and both have consumers: stop one"))
	}
}
