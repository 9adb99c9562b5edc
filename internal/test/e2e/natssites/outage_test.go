package natssites

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// run runs a pipeline, and returns the function that waits for its error.
func run(t *testing.T, source pipeline.Source, sink pipeline.Sink) (wait func() error) {
	p := pipeline.New("test", pipeline.WithLogger(slog.New(slog.DiscardHandler)))
	p.From(source).To(sink)
	ctx, cancel := context.WithTimeout(t.Context(), proctest.Patience)
	var err error
	done := make(chan struct{})
	go func() { defer close(done); err = p.Run(ctx) }()
	t.Cleanup(func() { cancel(); <-done })
	return func() error { <-done; return err }
}

func oneFrame() pipeline.Source { return pipelinetest.Feed(pipeline.Format{Size: 1}, []byte{1}) }

func awaitProducer(t *testing.T, nc *nats.Conn) {
	t.Helper()
	proctest.Eventually(t, "the producer", func() bool {
		return control.Stream{Conn: nc, Name: "cam"}.Request(t.Context(), time.Second, control.VerbDescribe, &control.Header{}, &control.Offer{}) == nil
	})
}

func TestRunFailsWhenAPlainConnectionGivesUp(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	nc := s.connect(nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0)) // the default 60 attempts, but sooner
	producer := run(t, oneFrame(), proctest.Publish(t, nc, "cam"))
	consumer := run(t, proctest.Subscribe(t, nc, "other"), &pipelinetest.Recording{})
	awaitProducer(t, nc)
	s.Shutdown()
	for _, err := range []error{producer(), consumer()} {
		if !errors.Is(err, nats.ErrConnectionClosed) || !errors.Is(err, nats.ErrNoServers) || !strings.Contains(err.Error(), "stages.Connect") {
			t.Errorf("Run returned %v", err)
		}
	}
}

// A server does not tell its clients of a lower max_payload, and nats.go does not reconnect after the violation.
func TestTheProducerDialsAgainAfterAFatalServerError(t *testing.T) {
	t.Parallel()
	s := newSite(t, "")
	producer := proctest.Producer(t, s.url, pattern()...).Start()
	takesFrames(t, s.url)
	write(t, s.path, "listen: \"127.0.0.1:-1\"\nmax_payload: 100")
	testenv.NoError(t, s.Reload())
	producer.AwaitLog("streams dial again").AwaitLog("Maximum Payload Violation")
	write(t, s.path, "listen: \"127.0.0.1:-1\"")
	testenv.NoError(t, s.Reload())
	takesFrames(t, s.url)
}

func TestTheCommandsAndConnectOutlastAServerThatRefusesThem(t *testing.T) {
	t.Parallel()
	const config = "authorization {user: me, password: me}"
	s := newSite(t, config)
	address := s.Addr().String()
	producer := proctest.Producer(t, s.as("me"), pattern()...).Start()
	takesFrames(t, s.as("me"))
	attempts := make(chan struct{}, 100)
	nc, err := stages.Connect(s.as("me"), nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0),
		nats.ReconnectErrHandler(func(*nats.Conn, error) {
			select {
			case attempts <- struct{}{}:
			default:
			}
		}))
	testenv.NoError(t, err)
	defer nc.Close()

	s.Shutdown()
	s.start(address, "authorization {user: me, password: changed}")
	producer.AwaitLog("NATS is unreachable").AwaitLog("authorization violation")
	proctest.Eventually(t, "more attempts than nats.go makes by default", func() bool { return len(attempts) > nats.DefaultMaxReconnect })
	s.Shutdown()
	s.start(address, config)
	producer.AwaitLog("NATS is back")
	takesFrames(t, s.as("me"))
	awaitProducer(t, nc)
}
