package control_test

import (
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestSendCredit(t *testing.T) {
	s := testenv.Must(natsd.Start(&server.Options{Host: "127.0.0.1"}))
	defer s.Shutdown()
	nc := testenv.Must(nats.Connect(s.ClientURL(), nats.Timeout(time.Minute)))
	defer nc.Close()
	stream, credit := control.Stream{Conn: nc, Name: strings.Repeat("n", 200)}, []byte("credit")
	if n := testing.AllocsPerRun(1000, func() { stream.SendCredit(credit, 0) }); n != 0 {
		t.Errorf("a credit costs %v allocations", n)
	}
	sub, err := nc.SubscribeSync(stream.Subject(control.VerbCredit))
	if err != nil || !stream.SendCredit(credit, time.Minute) {
		t.Fatalf("the credit was not sent: %v", err)
	}
	if m, err := sub.NextMsg(time.Minute); err != nil || string(m.Data) != "credit" {
		t.Errorf("got %v, %v", m, err)
	}
	if ip := stream.LocalIP(); ip != "127.0.0.1" {
		t.Errorf("the local address is %q", ip)
	}
	nc.Close()
	if stream.SendCredit(credit, 0) || stream.LocalIP() != "" {
		t.Error("a closed connection takes credits, or has an address")
	}
}
