package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"golang.org/x/sys/unix"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

// newServer prepares `penstock serve`, with a folder of its own for the token that it keeps.
func newServer(t *testing.T, config string, flags ...string) *proctest.Process {
	return proctest.Command(t, "penstock", append([]string{"serve"}, flags...)...).Env("XDG_CONFIG_HOME=" + config)
}

func printedURL(t *testing.T, server *proctest.Process) string {
	proctest.Eventually(t, "the server's URL", func() bool { return strings.Contains(server.Stdout(), "\n") || server.Exited() })
	url, _, _ := strings.Cut(server.Stdout(), "\n")
	return url
}

// tapWire returns the function that gives every byte which has crossed the wire since, as tcpdump would.
func tapWire(t *testing.T, end *pt.End) (captured func() []byte) {
	const everyProtocol = unix.ETH_P_ALL << 8 // in network order
	var fd int
	var err error
	end.Do(func() { fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0) })
	err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: end.Link.Attrs().Index}))
	testenv.NoError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	return func() (all []byte) {
		for packet := make([]byte, 1<<17); ; {
			n, _, err := unix.Recvfrom(fd, packet, unix.MSG_DONTWAIT)
			if err != nil {
				return all
			}
			all = append(all, packet[:n]...)
		}
	}
}

func TestWhatAPacketCaptureShows(t *testing.T) {
	t.Parallel()
	const picture = "a private view. "
	clip := "YUV4MPEG2 W256 H256 F25:1 Ip A1:1 Cmono\n" + strings.Repeat("FRAME\n"+strings.Repeat(picture, 256*256/len(picture)), 5)
	// Both tokens are 26 characters of base 32. So is the start of the NATS server's id, which is no secret.
	token := regexp.MustCompile(`[^A-Z2-7][A-Z2-7]{26}(?:[^A-Z2-7]|$)`)
	for _, c := range []struct {
		name                      string
		serve, producer, consumer []string
		encrypted, tokens         bool
	}{
		{name: "the README's recipe", encrypted: true},
		{name: "NATS without TLS", serve: []string{"--plaintext"}, encrypted: true, tokens: true},
		{name: "a lenient producer", producer: []string{"--plaintext"}, encrypted: true},
		{name: "a lenient consumer", consumer: []string{"--plaintext"}, encrypted: true},
		{name: "both ends lenient", producer: []string{"--plaintext"}, consumer: []string{"--plaintext"}, tokens: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			wire, out := pt.NewWire(t, 1500, 1), filepath.Join(t.TempDir(), "out.y4m")
			captured := tapWire(t, wire.Host)
			url := printedURL(t, startIn(wire.Host, newServer(t, t.TempDir(), append(c.serve, "--listen", "0.0.0.0")...)))
			producer := proctest.Command(t, "producer", append(c.producer, "site.cam0", writeTemp(t, "clip.y4m", clip))...).Env("NATS_URL=" + url)
			consumer := proctest.Command(t, "consumer", append(c.consumer, "site.cam0", out, "--report", out+".json")...).Env("NATS_URL=" + url)
			startIn(wire.Sensor, producer)
			startIn(wire.Host, consumer).Exits(0)
			producer.Exits(0)

			all := captured()
			if string(readAll(t, out)) != clip || len(all) < len(clip) {
				t.Fatalf("the clip did not cross the wire, which carried %d bytes", len(all))
			}
			if shown := bytes.Contains(all, []byte(picture)); shown == c.encrypted {
				t.Errorf("the capture shows the frames: %v", shown)
			}
			found := token.FindAll(all, -1)
			if len(found) > 0 != c.tokens {
				t.Errorf("the capture shows the tokens %q", found)
			}
			if c.encrypted && regexp.MustCompile(`"token":|\x00[A-Z2-7]{26}`).Match(all) {
				t.Error("the capture shows the link's token")
			}
			if path := proctest.ReadJSON[stages.ConsumerReport](t, out+".json").Path; path.Link != "tcp" || path.Encrypted != c.encrypted {
				t.Errorf("the path is %+v", path)
			}
		})
	}
}

func TestRequireEncrypted(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	for i, c := range []struct {
		producer, consumer string
		encrypted          bool
	}{{"", "", false}, {"--require encrypted", "--plaintext", true}, {"--plaintext", "--require encrypted", true}} {
		stream := fmt.Sprint("s", i)
		producer := proctest.Producer(t, url, strings.Fields(stream+" pattern --verify --frames 20 "+c.producer)...).Start()
		got := proctest.Consumer(t, url, strings.Fields(stream+" --verify --link tcp "+c.consumer)...).Start().Exits(0, "20 frames").Report()
		if sent := producer.Exits(0).ProducerReport(); got.Path.Encrypted != c.encrypted || sent.Consumers[0].Path.Encrypted != c.encrypted {
			t.Errorf("%+v: the paths are %+v and %+v", c, sent.Consumers[0].Path, got.Path)
		}
	}
	proctest.Consumer(t, url, "s", "--link", "rdma", "--require", "encrypted").Start().Exits(3, "RDMA has none")
	proctest.Producer(t, url, "s", "pattern", "--plaintext", "--require", "encrypted").Start().Exits(2, "leave one out")
}

func TestTheURLOfServeIsAllThatAClientNeeds(t *testing.T) {
	t.Parallel()
	wire, config := pt.NewWire(t, 1500, 1), t.TempDir()
	serve := func(config string, variables ...string) *proctest.Process {
		return startIn(wire.Host, newServer(t, config, "--listen", "0.0.0.0").Env(variables...))
	}
	server := serve(config)
	url := printedURL(t, server)
	secret, address, _ := strings.Cut(strings.TrimPrefix(url, "tls://"), "@")
	if info, err := os.Stat(filepath.Join(config, "penstock", "serve-token")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the kept token: %v, %v", info, err)
	}
	run := func(url, name string, args ...string) *proctest.Process {
		return startIn(wire.Sensor, proctest.Command(t, name, args...).Env("NATS_URL="+url))
	}
	producer := run(url, "producer", "s", "pattern", "--verify", "--frame-bytes", "64")

	// The producer stays through two restarts: one with the kept token, and one with nothing but the variable.
	for restart, again := range []func() *proctest.Process{
		func() *proctest.Process { return serve(config) },
		func() *proctest.Process { return serve(t.TempDir(), "NATS_TOKEN="+secret) },
	} {
		run(url, "consumer", "s", "--verify", "--frames", "3").Exits(0, "3 frames")
		server.Kill()
		if server = again(); printedURL(t, server) != url {
			t.Fatalf("after restart %d the URL is %s, not %s", restart, server.Stdout(), url)
		}
	}
	run("nats://"+secret+"@"+address, "consumer", "s", "--verify", "--frames", "3").Exits(0, "3 frames")
	for range 4 { // nats.go tries a list in random order, and nothing listens on the other port
		run(url+","+url+"0", "consumer", "s", "--frames", "1").Exits(0)
	}
	run("tls://wrong@"+address, "consumer", "s").Exits(1, "the token is missing or wrong")
	run(address, "penstock", "ls").Exits(1, "the token is missing or wrong")
	wire.Sensor.Do(func() {
		if nc, err := stages.Connect(url); err != nil {
			t.Error(err)
		} else {
			nc.Close()
		}
		if _, err := nats.Connect(url, nats.Timeout(proctest.Patience)); !errors.Is(err, nats.ErrTLS) {
			t.Errorf("a plain nats.Connect: %v", err)
		}
	})

	// A server that does not know the token is never told it, with TLS or without.
	producer.Kill()
	server.Kill()
	server = serve(t.TempDir())
	printedURL(t, server)
	run(url, "consumer", "s").Exits(1, "does not have the pinned key")
	server.Kill()
	captured := tapWire(t, wire.Host)
	printedURL(t, startIn(wire.Host, newServer(t, config, "--listen", "0.0.0.0", "--plaintext")))
	if run(url, "consumer", "s").Exits(1, "does not offer it"); bytes.Contains(captured(), []byte(secret)) {
		t.Error("the token went to a server without TLS")
	}
}

const nobody = 65534

// asNobody runs a program as another user, by a descriptor, as that user cannot enter the test's folders.
func asNobody(t *testing.T, p *proctest.Process) *proctest.Process {
	if os.Geteuid() != 0 {
		testenv.Missing(t, testenv.Root, "only root can be another user")
	}
	program, err := os.Open(p.Cmd.Path)
	testenv.NoError(t, err)
	t.Cleanup(func() { program.Close() })
	p.Cmd.Path, p.Cmd.ExtraFiles, p.Cmd.Dir = "/proc/self/fd/3", []*os.File{program}, "/"
	p.Cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return p.Env("SUDO_UID=")
}

func TestServeOnLoopbackAdmitsOnlyItsOwnUserAndRoot(t *testing.T) {
	t.Parallel()
	ls := func(url string) *proctest.Process { return proctest.Command(t, "penstock", "ls", "s", "--nats", url) }
	const admitted = "nobody answers for s"
	url := printedURL(t, newServer(t, t.TempDir(), "--listen", "127.0.0.1:0").Env("SUDO_UID=").Start())
	proctest.Connect(t, url) // a plain client of the same user
	asNobody(t, ls(url)).Start().Exits(1, "admits only its own user and root")

	theirs := printedURL(t, asNobody(t, newServer(t, "", "--listen", "localhost:0")).Start())
	asNobody(t, ls(theirs)).Start().Exits(1, admitted)
	ls(theirs).Start().Exits(1, admitted)

	bySudo := printedURL(t, newServer(t, "", "--listen", "127.0.0.1:0").Env(fmt.Sprint("SUDO_UID=", nobody)).Start())
	asNobody(t, ls(bySudo)).Start().Exits(1, admitted)
}

func TestTheDefaultServerGivesNoOtherUserTheFrames(t *testing.T) {
	t.Parallel()
	host, clip := pt.NewWire(t, 1500, 1).Host, writeTemp(t, "private.y4m", tinyClip)
	producer := func() *proctest.Process { return proctest.Command(t, "producer", "cam", clip).Env("SUDO_UID=") }
	embedding := startIn(host, producer()).AwaitLog("embeds one")
	if stranger := startIn(host, asNobody(t, proctest.Command(t, "consumer", "cam", "-"))).Exits(1, "only its own user"); stranger.Stdout() != "" {
		t.Errorf("another user got %q", stranger.Stdout())
	}
	if got := startIn(host, proctest.Command(t, "consumer", "cam", "-")).Exits(0).Stdout(); got != tinyClip {
		t.Errorf("its own user got %q", got)
	}
	embedding.Exits(0, "from user 65534")

	// Another user's server on another address is no obstacle. It does not help that user to take the default one.
	elsewhere := startIn(host, asNobody(t, newServer(t, "", "--listen", "127.0.0.2")))
	printedURL(t, elsewhere)
	startIn(host, proctest.Command(t, "producer", "cam", clip, "--wait", "0").Env("SUDO_UID=")).Exits(0, "embeds one")
	url := printedURL(t, startIn(host, asNobody(t, newServer(t, ""))))
	startIn(host, proctest.Command(t, "penstock", "ls").Env("SUDO_UID=", "NATS_TOKEN=sesame")).Exits(1, "port 4222 belongs to user 65534")
	startIn(host, producer()).Exits(1, "port 4222 belongs to user 65534")
	startIn(host, producer().Env("NATS_URL="+url))
	startIn(host, asNobody(t, proctest.Command(t, "consumer", "cam"))).Exits(0, "2 frames")
}

func TestThePageIsOnlyForItsOwnUser(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	proctest.Producer(t, url, "cam", "pattern:video", "--video-layout", "64x64:nv12", "--fps", "30", "--wait", "0").Start()
	page := pageURL(t, proctest.Command(t, "penstock", "watch", "--listen", "0", "--nats", url).Env("SUDO_UID=").Start())
	proctest.Eventually(t, "a picture", func() bool {
		_, body := httpGet(t, page+"api/preview?stream=cam")
		return strings.HasPrefix(body, "\xff\xd8")
	})
	address := strings.Trim(strings.TrimPrefix(page, "http://"), "/")
	for _, path := range []string{"/api/preview?stream=cam", "/api/state"} {
		const get = `exec 4<>"/dev/tcp/${0/://}"; printf 'GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n' "$1" >&4; cat <&4`
		answer := asNobody(t, proctest.Command(t, testenv.Tool(t, "bash"), "-c", get, address, path)).Start().Exits(0).Stdout()
		if !strings.HasPrefix(answer, "HTTP/1.0 403") || !strings.Contains(answer, "from user 65534") {
			t.Errorf("another user's %s got %.100q", path, answer)
		}
	}

	// As with ssh -L, a process of this user's passes the connection on.
	tunnel, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.NoError(t, err)
	defer tunnel.Close()
	go func() {
		near, err := tunnel.Accept()
		if err != nil {
			return
		}
		defer near.Close()
		if far, err := net.Dial("tcp", address); err == nil {
			defer far.Close()
			go func() { _, _ = io.Copy(far, near) }()
			_, _ = io.Copy(near, far)
		}
	}()
	if code, _ := httpGet(t, "http://"+tunnel.Addr().String()+"/api/state"); code != 200 {
		t.Errorf("through a tunnel: status %d", code)
	}
}

func TestTheProcessListShowsNoSecret(t *testing.T) {
	t.Parallel()
	server := newServer(t, "", "--listen", "127.0.0.1:0", "--token", "sesame").Start()
	url := printedURL(t, server)
	address := strings.TrimPrefix(url, "nats://sesame@")
	processes := []*proctest.Process{server}
	for _, flags := range [][]string{
		{"--nats", url}, {"--nats=sesame@" + address + "," + url}, {"--nats", address, "--token=sesame", "--password", "sesame"},
	} {
		// It has connected, so the secret that it uses is whole.
		processes = append(processes, proctest.Command(t, "consumer", append(flags, "s")...).Start().AwaitLog("waiting for a producer"))
	}
	for _, p := range processes {
		shown := string(readAll(t, fmt.Sprintf("/proc/%d/cmdline", p.Cmd.Process.Pid)))
		if strings.Contains(shown, "sesame") || !strings.Contains(shown, "127.0.0.1:") {
			t.Errorf("the process list shows %q", shown)
		}
	}
}
