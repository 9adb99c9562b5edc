package natsd

import (
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// slowAuthentication outlasts nats.go's timeout, and the server's usual wait before its first PING.
type slowAuthentication struct{}

func (slowAuthentication) Check(server.ClientAuthentication) bool {
	time.Sleep(2500 * time.Millisecond)
	return true
}

func TestAClientWaitsForAServerThatIsSlowToAdmitIt(t *testing.T) {
	s, err := Start(&server.Options{Host: "127.0.0.1", CustomClientAuthentication: slowAuthentication{}})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Shutdown()
	nc, err := (&natsclient.Config{URL: s.ClientURL()}).Dial(nil)
	if err != nil {
		t.Fatal(err)
	}
	nc.Close()
}
