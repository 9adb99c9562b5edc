package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// A mockConn records the messages that are sent on it.
type mockConn struct {
	link.Conn
	sent [][]byte
}

func (m *mockConn) Deliver(_ context.Context, message []byte) error {
	m.sent = append(m.sent, bytes.Clone(message))
	return nil
}

func receiveAll(b *InBand, fragments [][]byte) (packets []*Packet, err error) {
	for _, fragment := range fragments {
		p, err := b.Receive(fragment)
		if err != nil {
			return packets, err
		}
		if p != nil {
			packets = append(packets, p)
		}
	}
	return packets, nil
}

// FuzzInBand puts anything before a format, as when a message was cut short. The format must arrive whole.
func FuzzInBand(f *testing.F) {
	for _, n := range []uint16{0, 950, 2000, 60000} {
		f.Add([]byte{typeFragment, flagFirst, 'f', 0, 0, 0, 0, '{'}, n)
	}
	f.Fuzz(func(t *testing.T, before []byte, n uint16) {
		conn := &mockConn{sent: [][]byte{before[:min(len(before), flow.MaxMessage)]}}
		want := pipeline.Format{Size: 8, Attrs: map[string]string{"a": strings.Repeat("x", int(n))}}
		testenv.NoError(t, NewProducerInBand(conn).SendFormat(t.Context(), 7, testenv.Must(json.Marshal(want))))
		packets, err := receiveAll(NewConsumerInBand(nil), conn.sent)
		if err != nil || len(packets) == 0 || len(conn.sent[1]) > flow.MaxMessage {
			t.Fatalf("%d packets: %v", len(packets), err)
		}
		_, _ = DecodeFormat(packets[0].JSON, 8, 100) // it may be anything
		last := packets[len(packets)-1]
		if got, err := DecodeFormat(last.JSON, 8, 100); err != nil || last.Kind != KindFormat || last.Number != 7 || got.Attrs["a"] != want.Attrs["a"] {
			t.Fatalf("got %c %d: %v", last.Kind, last.Number, err)
		}
		if _, err := DecodeFormat(last.JSON, 7, 100); !errors.Is(err, flow.ErrProtocol) {
			t.Fatalf("a format that does not fit the slots: %v", err)
		}
		if _, err := receiveAll(NewProducerInBand(nil), conn.sent); n > maxRequest && !errors.Is(err, flow.ErrProtocol) {
			t.Fatalf("a producer took %d bytes: %v", n, err)
		}
	})
}
