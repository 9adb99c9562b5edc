package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// sessionGrace is how long a peer that has no step running keeps others out.
const sessionGrace = 10 * time.Second

// Serve answers other hosts' tests, one at a time, until ctx ends or, with once, the first is over.
// With a patience that is not zero, it fails if no peer comes for that long.
func (e *End) Serve(ctx context.Context, once bool, patience time.Duration) error {
	ctx, cancel := context.WithCancel(ctx)
	s := &server{End: e, epoch: control.NewID(), stop: func() {}}
	defer func() { cancel(); s.stop() }()
	requests := make(chan *nats.Msg)
	stop, err := e.subjects().Listen(verbDoctor, func(m *nats.Msg) {
		select {
		case requests <- m:
		case <-ctx.Done():
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	if err := e.Conn.Flush(); err != nil {
		return err
	}
	e.Log.Info("waiting: on the other host, run penstock doctor --peer " + e.Name + " with the same NATS server")
	for idle := time.Now(); ; {
		var tick <-chan time.Time
		if s.running == nil {
			tick = time.After(100 * time.Millisecond)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-s.running:
			s.running, idle = nil, time.Now()
		case <-tick:
			if s.session != 0 && time.Since(idle) > sessionGrace {
				if s.session = 0; once {
					return errors.New("the peer left before its test was over")
				}
			}
			if s.session == 0 && patience > 0 && time.Since(idle) > patience {
				return fmt.Errorf("no peer came within %v", patience)
			}
		case m := <-requests:
			step := s.handle(ctx, m)
			if step != "" {
				idle = time.Now()
			}
			if step == stepBye && once {
				return e.Conn.Flush()
			}
		}
	}
}

// A server is the state of Serve, and belongs to its goroutine.
type server struct {
	*End
	epoch   control.ID
	session control.ID
	running chan struct{} // closed when the step ends; nil if there is none
	stop    func()        // ends the step, and waits for it
}

// handle returns the request's step, or "" if it was not taken up.
func (s *server) handle(ctx context.Context, m *nats.Msg) string {
	var q request
	answer := &reply{Header: control.Header{Epoch: s.epoch}, From: control.Self()}
	refuse := func(code string, reason any) string {
		answer.Refusal = &control.Refusal{Code: code, Reason: fmt.Sprint(reason)}
		s.subjects().Reply(m, answer)
		return ""
	}
	switch err := control.Decode(m.Data, &q); {
	case err != nil:
		return refuse(control.Denied, err)
	case q.Step != stepHello && q.Epoch != s.epoch: // it is for another doctor of this name
		return ""
	case s.session != 0 && q.Session != s.session:
		return refuse(control.Busy, "the other host is busy with another test")
	case q.Step == stepAlive:
		s.subjects().Reply(m, answer)
		return q.Step
	case q.Step == stepHello || q.Step == stepBye:
		if s.stop(); q.Step == stepHello {
			s.session = q.Session
		} else {
			s.session = 0
			s.Log.Info("the test is over; the peer has the results", "peer", q.From.String())
		}
		s.subjects().Reply(m, answer)
		return q.Step
	case !slices.Contains([]string{stepSend, stepReceive, stepEcho}, q.Step) || q.Link != link.RDMA && q.Link != link.TCP:
		return refuse(control.Denied, fmt.Sprintf("there is no step %.20q on link %.20q: use the same version of penstock on both hosts", q.Step, q.Link))
	}
	s.stop() // the peer has given up on the step before
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	s.session, s.running, s.stop = q.Session, done, func() { cancel(); <-done }
	s.Log.Info("testing", "peer", q.From.String(), "link", q.Link, "step", q.Step)
	go func() {
		defer close(done)
		var err error
		if answer.Leg, err = s.play(ctx, q, false); err == nil {
			s.subjects().Reply(m, answer)
			return
		}
		if ctx.Err() == nil {
			s.Log.Warn("the step failed", "link", q.Link, "step", q.Step, "error", err)
		}
		refuse(control.Denied, err)
	}()
	return q.Step
}
