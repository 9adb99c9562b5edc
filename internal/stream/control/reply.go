package control

import (
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"
)

// importedReply begins the reply subject that a server gives a request from another account. Servers refuse it from
// clients, so a requester cannot use it to aim a reply elsewhere.
const importedReply = "_R_."

// Reply answers a request. If the answer exceeds max_payload, the requester gets a refusal that says so. A lost
// reply is asked for again.
func (s Stream) Reply(request *nats.Msg, m Message) { s.ReplyOn(verbReply, request, m) }

// ReplyOn is Reply for requests whose answers have another verb. It publishes only on that verb's subjects, or to
// another account: otherwise a requester could have this end publish wherever it has permission.
func (s Stream) ReplyOn(verb string, request *nats.Msg, m Message) {
	if request.Reply == "" {
		return
	}
	if strings.HasPrefix(request.Reply, importedReply) {
		if err := s.conn().LastError(); errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), `"`+importedReply) {
			s.unanswered(request, fmt.Errorf("%w: to answer another account, let this user publish on %s>", err, importedReply))
		}
	} else if !s.isInbox(verb, request.Reply) {
		s.unanswered(request, fmt.Errorf("its reply subject is %.300q, not %s.ID: check any mapping that rewrites it", request.Reply, s.Subject(verb)))
		return
	}
	data, err := encode(m)
	if err != nil {
		s.unanswered(request, err)
		return
	}
	if !errors.Is(s.conn().Publish(request.Reply, data), nats.ErrMaxPayload) {
		return // any other error is an outage, or Fault's to report
	}
	err = s.tooLarge("the answer of "+Self().String(), len(data))
	s.unanswered(request, err)
	refusal := Header{Epoch: m.header().Epoch, Refusal: &Refusal{Code: Denied, Reason: err.Error()}}
	if original := m.header().Refusal; original != nil {
		refusal.Refusal.Code = original.Code // the requester acts on it
	}
	if data, err = encode(&refusal); err == nil {
		_ = s.conn().Publish(request.Reply, data) // if even this does not fit, the log has the reason
	}
}

// isInbox reports whether a subject is the verb's, with one more token.
func (s Stream) isInbox(verb, subject string) bool {
	id, ok := strings.CutPrefix(subject, s.Subject(verb)+".")
	return ok && !strings.Contains(id, ".")
}

// unansweredLines bounds the whole process's log, as requesters retry several times a second.
var unansweredLines = rate.NewLimiter(1, 10)

func (s Stream) unanswered(request *nats.Msg, reason error) {
	if s.Log != nil && unansweredLines.Allow() {
		s.Log.Warn("cannot answer a request", "subject", request.Subject, "reason", reason.Error())
	}
}
