// Package natssites runs Penstock on NATS servers that are set up as sites really set them up.
package natssites

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// serverConfig is the variable that turns the test binary into a NATS server, for use in a network namespace.
const serverConfig = "PENSTOCK_TEST_NATS_CONFIG"

func TestMain(m *testing.M) {
	path := os.Getenv(serverConfig)
	if path == "" {
		proctest.Main(m)
		return
	}
	options, err := server.ProcessConfigFile(path)
	if err == nil {
		_, err = natsd.Start(options)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Fprintln(os.Stderr, "the server is ready")
	time.Sleep(2 * proctest.Patience) // the test kills it
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	testenv.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	testenv.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func tempFile(t *testing.T, name, text string) string {
	return write(t, filepath.Join(t.TempDir(), name), text)
}

// A site is a NATS server on a free loopback port.
type site struct {
	*server.Server
	t         *testing.T
	url, path string
}

func newSite(t *testing.T, config string) *site {
	t.Helper()
	s := &site{t: t, path: filepath.Join(t.TempDir(), "nats.conf")}
	s.start("127.0.0.1:-1", config)
	return s
}

func (s *site) start(address, config string) {
	s.t.Helper()
	options, err := server.ProcessConfigFile(write(s.t, s.path, fmt.Sprintf("listen: %q\n%s", address, config)))
	testenv.NoError(s.t, err)
	options.AuthTimeout = 60 // for a busy machine
	s.Server, err = natsd.Start(options)
	testenv.NoError(s.t, err)
	s.t.Cleanup(s.Shutdown)
	s.url = s.ClientURL()
}

func (s *site) connect(options ...nats.Option) *nats.Conn {
	s.t.Helper()
	return proctest.Connect(s.t, s.url, options...)
}

// as returns the URL for a user whose password is its name.
func (s *site) as(user string) string {
	return strings.Replace(s.url, "://", "://"+user+":"+user+"@", 1)
}

// pattern is the arguments of a small live stream, "cam", that runs until it is stopped.
func pattern(flags ...string) []string {
	return append([]string{"cam", "pattern", "--verify", "--frame-bytes", "64", "--fps", "100"}, flags...)
}

// takesFrames checks that a consumer can join "cam".
func takesFrames(t *testing.T, url string, flags ...string) {
	t.Helper()
	proctest.Consumer(t, url, append(flags, "cam", "--verify", "--frames", "3")...).Start().Exits(0, "3 frames")
}

func ls(t *testing.T, url string, args ...string) *proctest.Process {
	return proctest.Command(t, "penstock", append([]string{"ls", "--nats", url}, args...)...)
}

// listed runs ls until it shows every text, as a busy machine may miss its deadline.
func listed(t *testing.T, url string, args []string, texts ...string) (p *proctest.Process) {
	t.Helper()
	proctest.Eventually(t, fmt.Sprintf("ls to show %q", texts), func() bool {
		p = ls(t, url, args...).Start()
		p.Wait()
		return containsAll(p.Stdout(), texts...)
	})
	return p
}

// watched waits until the data of watch's page holds every text.
func watched(t *testing.T, url string, texts ...string) {
	t.Helper()
	p := proctest.Command(t, "penstock", "watch", "--listen", "0", "--nats", url).Start()
	proctest.Eventually(t, fmt.Sprintf("watch to show %q", texts), func() bool {
		page := regexp.MustCompile(`http://\S+/`).FindString(p.Stdout())
		if page == "" {
			return false
		}
		response, err := http.Get(page + "api/state")
		testenv.NoError(t, err)
		defer response.Body.Close()
		state, err := io.ReadAll(response.Body)
		testenv.NoError(t, err)
		return containsAll(string(state), texts...)
	})
}

func containsAll(text string, parts ...string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

func neverSaid(t *testing.T, p *proctest.Process, text string) {
	t.Helper()
	if strings.Contains(p.Log(), text) {
		t.Errorf("%s said %q", p.Cmd.Args, text)
	}
}

// tlsBlock returns a server's TLS settings, and the file of its self-signed certificate.
func tlsBlock(t *testing.T, more string) (config, ca string) {
	public, private, err := ed25519.GenerateKey(nil)
	testenv.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	testenv.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	testenv.NoError(t, err)
	ca = tempFile(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})))
	keyFile := tempFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	return fmt.Sprintf("tls {cert_file: %q, key_file: %q, %s}\n", ca, keyFile, more), ca
}

// quiet keeps nats.go from printing the errors that a test causes on purpose.
var quiet = nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {})
