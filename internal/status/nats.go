package status

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/control"
)

const (
	maxAnswersASecond = 50
	maxEnds           = 2048 // answers to one query
)

// Answer has an end answer the stream's queries until stop is called.
func Answer(stream control.Stream, look func(Query) End) (stop func() error, err error) {
	var second, answers int64
	sub, err := stream.Listen(VerbStatus, func(m *nats.Msg) {
		if now := time.Now().Unix(); now != second {
			second, answers = now, 0
		}
		var q Query
		id, ours := strings.CutPrefix(m.Reply, stream.Subject(VerbReport)+".")
		if answers++; answers > maxAnswersASecond || !ours || strings.Contains(id, ".") || control.Decode(m.Data, &q) != nil {
			return
		}
		end := look(q)
		end.Version = control.Version
		if data, err := json.Marshal(end); err == nil {
			_ = stream.Conn.Publish(m.Reply, data) // it is asked for again
		}
	})
	return func() error { _ = sub.Unsubscribe(); return nil }, err // it fails only on a closed connection
}

// Ask returns the answers of a stream's ends, the producer's first. It waits until the producer and
// as many consumers as that has have answered, or else for as long as patience.
func Ask(ctx context.Context, stream control.Stream, q Query, patience time.Duration) ([]End, error) {
	inbox := stream.Subject(VerbReport) + "." + rand.Text()
	sub, err := stream.Conn.SubscribeSync(inbox)
	if err != nil {
		return nil, fmt.Errorf("subscribe on NATS: %w", err)
	}
	defer func() { _ = sub.Unsubscribe() }() // it fails only on a closed connection
	q.Version = control.Version
	data, err := json.Marshal(q)
	if err == nil {
		err = stream.Conn.PublishRequest(stream.Subject(VerbStatus), inbox, data)
	}
	if err != nil {
		return nil, fmt.Errorf("ask for the status of %s: %w", stream.Name, err)
	}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var ends []End
	for expected, streaming := maxEnds, 0; streaming < expected && len(ends) < maxEnds; {
		m, err := sub.NextMsgWithContext(waiting)
		if err != nil {
			break
		}
		var e End
		if json.Unmarshal(m.Data, &e) != nil || e.Version != control.Version || e.Stream != stream.Name {
			continue
		}
		if ends = append(ends, e); e.Role == Producer {
			expected = len(e.Peers)
		} else if e.State == "streaming" {
			streaming++
		}
	}
	slices.SortFunc(ends, func(a, b End) int {
		return cmp.Or(cmp.Compare(b.Role, a.Role), cmp.Compare(a.Process.Host, b.Process.Host), cmp.Compare(a.Process.PID, b.Process.PID), cmp.Compare(a.ID, b.ID))
	})
	if len(ends) == 0 {
		return nil, cmp.Or(ctx.Err(), denied(stream.Conn, stream.Subject(VerbStatus)), denied(stream.Conn, inbox))
	}
	return ends, nil
}

// AnnouncedWithin is how long it takes to hear from every producer.
const AnnouncedWithin = 2200 * time.Millisecond

// Discover calls found with a stream's name each time that its producer announces it, until stop is
// called.
func Discover(nc *nats.Conn, found func(stream string)) (stop func(), err error) {
	all := control.Stream{Conn: nc, Name: ">"}
	prefix := strings.TrimSuffix(all.Subject(control.VerbAnnounce), ">")
	sub, err := all.Listen(control.VerbAnnounce, func(m *nats.Msg) {
		if name := strings.TrimPrefix(m.Subject, prefix); control.CheckName("stream", name) == nil {
			found(name)
		}
	})
	if err == nil {
		err = cmp.Or(nc.Flush(), denied(nc, all.Subject(control.VerbAnnounce)))
	}
	return func() { _ = sub.Unsubscribe() }, err
}

// denied returns the error if NATS has last refused the connection this subject.
func denied(nc *nats.Conn, subject string) error {
	if err := nc.LastError(); errors.Is(err, nats.ErrPermissionViolation) && strings.Contains(err.Error(), `"`+subject+`"`) {
		return fmt.Errorf("%w: give this user the permissions in docs/observability.md, or name the streams that it may see", err)
	}
	return nil
}
