package proctest

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

// Patience is the timeout of every wait. It is long, as it only serves to turn a hang into a failure.
const Patience = 2 * time.Minute

// NATS starts a server on a free loopback port until the test ends, and returns its URL.
func NATS(t testing.TB) string {
	t.Helper()
	s, err := natsd.Start(&server.Options{Host: "127.0.0.1"})
	testenv.NoError(t, err)
	t.Cleanup(s.Shutdown)
	return s.ClientURL()
}

// Connect connects to NATS with a timeout that suits a busy machine, and disconnects when the test ends.
func Connect(t testing.TB, url string, options ...nats.Option) *nats.Conn {
	t.Helper()
	nc, err := nats.Connect(url, append(options, nats.Timeout(Patience))...)
	if err != nil {
		t.Fatalf("connect to NATS: %v", err)
	}
	t.Cleanup(nc.Close)
	return nc
}

// Eventually waits until the condition is true.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// A Process is one run of a program. It is killed when the test ends, and its log is shown if the
// test has failed.
type Process struct {
	// Cmd may be adjusted before Start.
	Cmd *exec.Cmd

	t              testing.TB
	report         string
	stdout, stderr lockedBuffer
	exited         chan struct{}
}

// Command prepares a program: one that [Bin] knows, or any other by its absolute path. It does not
// inherit the NATS_ and OTEL_ variables.
func Command(t testing.TB, name string, args ...string) *Process {
	t.Helper()
	if !filepath.IsAbs(name) {
		name = Bin(t, name)
	}
	p := &Process{Cmd: exec.Command(name, args...), t: t, exited: make(chan struct{})}
	p.Cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "NATS_") || strings.HasPrefix(v, "OTEL_")
	})
	p.Cmd.Stdout, p.Cmd.Stderr, p.Cmd.WaitDelay = &p.stdout, &p.stderr, time.Second
	return p
}

// Producer prepares a producer with a report, on the given NATS server.
func Producer(t testing.TB, url string, args ...string) *Process {
	t.Helper()
	return Command(t, "producer", args...).End(url)
}

// Consumer prepares a consumer with a report, on the given NATS server.
func Consumer(t testing.TB, url string, args ...string) *Process {
	t.Helper()
	return Command(t, "consumer", args...).End(url)
}

// End adds the flags --nats and --report, which both ends of a stream take.
func (p *Process) End(url string) *Process {
	p.report = filepath.Join(p.t.TempDir(), "report.json")
	p.Cmd.Args = append(p.Cmd.Args, "--nats", url, "--report", p.report)
	return p
}

// Env adds variables, as NAME=VALUE.
func (p *Process) Env(variables ...string) *Process {
	p.Cmd.Env = append(p.Cmd.Env, variables...)
	return p
}

// Start starts the process.
func (p *Process) Start() *Process {
	p.t.Helper()
	testenv.NoError(p.t, p.Cmd.Start())
	go func() {
		_ = p.Cmd.Wait() // Wait reads the exit code
		close(p.exited)
	}()
	p.t.Cleanup(func() {
		p.Kill()
		p.checkReport()
		if log := p.Log(); p.t.Failed() {
			p.t.Logf("%s (%v):\n%s", strings.Join(p.Cmd.Args, " "), p.Cmd.ProcessState, log[max(len(log)-8000, 0):])
		}
	})
	return p
}

// Signal sends the process a signal.
func (p *Process) Signal(s os.Signal) {
	p.t.Helper()
	testenv.NoError(p.t, p.Cmd.Process.Signal(s))
}

// Kill ends the process at once, if it is running, and waits for it.
func (p *Process) Kill() {
	_ = p.Cmd.Process.Kill()
	<-p.exited
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait returns the exit code, which is -1 after a signal.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.t.Fatalf("%s hangs", p.Cmd.Args)
	}
	return p.Cmd.ProcessState.ExitCode()
}

// Exits waits for the process, and checks its exit code and that its log holds each text.
func (p *Process) Exits(code int, texts ...string) *Process {
	p.t.Helper()
	if got := p.Wait(); got != code {
		p.t.Fatalf("%s exited with %d, not %d", p.Cmd.Args, got, code)
	}
	for _, text := range texts {
		if !strings.Contains(p.Log(), text) {
			p.t.Fatalf("%s did not say %q", p.Cmd.Args, text)
		}
	}
	return p
}

// AwaitLog waits until the log holds the text.
func (p *Process) AwaitLog(text string) *Process {
	p.t.Helper()
	Eventually(p.t, "the log line "+text, func() bool { return p.Exited() || strings.Contains(p.Log(), text) })
	if !strings.Contains(p.Log(), text) {
		p.t.Fatalf("%s ended without saying %q", p.Cmd.Args, text)
	}
	return p
}

// Log returns the standard error so far.
func (p *Process) Log() string { return p.stderr.String() }

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// ReportFile returns the path of the report.
func (p *Process) ReportFile() string { return p.report }

// Report returns the report of a consumer that has ended.
func (p *Process) Report() stages.ConsumerReport {
	p.t.Helper()
	return ReadJSON[stages.ConsumerReport](p.t, p.report)
}

// ProducerReport returns the report of a producer that has ended.
func (p *Process) ProducerReport() stages.ProducerReport {
	p.t.Helper()
	return ReadJSON[stages.ProducerReport](p.t, p.report)
}

// ReadJSON decodes a file.
func ReadJSON[T any](t testing.TB, path string) (value T) {
	t.Helper()
	text, err := os.ReadFile(path)
	testenv.NoError(t, err)
	testenv.NoError(t, json.Unmarshal(text, &value))
	return value
}

type lockedBuffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}
