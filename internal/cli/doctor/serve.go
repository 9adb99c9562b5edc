package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// sessionGrace is how long a session may stay idle between steps before it expires.
const sessionGrace = 10 * time.Second

// Serve answers other hosts' tests, one at a time, until ctx ends. With once, it returns after the first test. If timeout is
// not zero, it fails when no peer has come for that long.
func (e *End) Serve(ctx context.Context, once bool, timeout time.Duration) error {
	facts, err := json.Marshal(e.Facts)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	s := &server{End: e, facts: facts, epoch: control.NewID(), stop: func() {}}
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
				s.session = 0
				if once {
					return errors.New("the peer left before its test was over")
				}
			}
			if s.session == 0 && timeout > 0 && time.Since(idle) > timeout {
				return fmt.Errorf("no peer came within %v", timeout)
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

// A server is the state of Serve. Only Serve's goroutine changes it.
type server struct {
	*End
	facts   []byte
	epoch   control.ID
	session control.ID
	running chan struct{} // closed when the step ends; nil if there is none
	stop    func()        // ends the step, and waits for it
}

// handle serves a request. It returns the request's step, or "" if the request was refused or ignored.
func (s *server) handle(ctx context.Context, m *nats.Msg) string {
	var q request
	answer := &reply{Header: control.Header{Epoch: s.epoch}, From: control.Self(), GPU: s.GPU != nil}
	refuse := func(code string, reason any) string {
		answer.Refusal = &control.Refusal{Code: code, Reason: fmt.Sprint(reason)}
		s.subjects().Reply(m, answer)
		return ""
	}
	switch err := control.Decode(m.Data, &q); {
	case err != nil:
		return refuse(control.Denied, err)
	case q.Step != stepHello && q.Epoch != s.epoch: // the request is for another server with the same name
		return ""
	case s.session != 0 && q.Session != s.session:
		return refuse(control.Busy, "the other host is busy with another test")
	case q.Step == stepAlive:
		s.subjects().Reply(m, answer)
		return q.Step
	case q.Step == stepFacts:
		if q.Offset == 0 {
			s.Log.Info("sending this host's facts, for the peer's report", "peer", q.From.String())
		}
		rest := s.facts[min(max(q.Offset, 0), len(s.facts)):]
		answer.Facts = rest[:min(len(rest), factsPage)]
		s.subjects().Reply(m, answer)
		return q.Step
	case q.Step == stepHello || q.Step == stepBye:
		s.stop()
		if q.Step == stepHello {
			s.session = q.Session
		} else {
			s.session = 0
			s.Log.Info("the test is over; the peer has the results", "peer", q.From.String())
		}
		s.subjects().Reply(m, answer)
		return q.Step
	case !slices.Contains([]string{stepSend, stepReceive, stepEcho}, q.Step) || q.Link != link.RDMA && q.Link != link.TCP:
		return refuse(control.Denied, fmt.Sprintf("there is no step %.20q on link %.20q: use the same version of penstock on both hosts", q.Step, q.Link))
	case q.Mode != "" && !slices.Contains(testModes, q.Mode):
		return refuse(control.Denied, fmt.Sprintf("there is no mode %.20q: use the same version of penstock on both hosts", q.Mode))
	}
	s.stop() // the peer has given up on the previous step
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	s.session, s.running, s.stop = q.Session, done, func() { cancel(); <-done }
	s.logStep(q.From.String(), q)
	go func() {
		defer close(done)
		var err error
		if answer.Result, err = s.runLocalSide(ctx, q, false); err == nil {
			s.subjects().Reply(m, answer)
			return
		}
		if ctx.Err() == nil {
			s.Log.Warn("the step failed", "link", q.Link, "mode", cmp.Or(q.Mode, modeAuto), "step", q.Step, "error", err)
		}
		refuse(control.Denied, err)
	}()
	return q.Step
}
