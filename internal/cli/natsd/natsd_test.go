package natsd

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/internal/stream/natsclient"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// slowAuthentication outlasts nats.go's timeout, and the server's usual wait before its first PING.
type slowAuthentication struct{}

func (slowAuthentication) Check(server.ClientAuthentication) bool {
	time.Sleep(2500 * time.Millisecond)
	return true
}

func TestAClientWaitsForAServerThatIsSlowToAdmitIt(t *testing.T) {
	s := testenv.Must(Start(&server.Options{Host: "127.0.0.1", CustomClientAuthentication: slowAuthentication{}}))
	defer s.Shutdown()
	testenv.Must((&natsclient.Config{URL: s.ClientURL()}).Dial()).Close()
}

func TestStartReportsAPortThatIsInUse(t *testing.T) {
	first := testenv.Must(Start(&server.Options{Host: "127.0.0.1"}))
	defer first.Shutdown()
	_, err := Start(&server.Options{Host: "127.0.0.1", Port: first.Addr().(*net.TCPAddr).Port})
	if err == nil || !strings.Contains(err.Error(), "Error listening on port") {
		t.Errorf("got the error %v", err)
	}
}
