package natssites

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
)

// connects checks that a consumer gets onto NATS.
func connects(t *testing.T, flags []string, variables ...string) *proctest.Process {
	t.Helper()
	return proctest.Command(t, "consumer", append(flags, "cam")...).Env(variables...).Start().AwaitLog("waiting for a producer")
}

func TestHandshakeFirstNeedsNoFlag(t *testing.T) {
	t.Parallel()
	// The server hangs up on a client that waits for its greeting, or else the client gives up first.
	for _, timeout := range []string{"1", "60"} {
		t.Run(timeout, func(t *testing.T) {
			t.Parallel()
			config, ca := tlsBlock(t, "handshake_first: true, timeout: "+timeout)
			url := newSite(t, config).url
			untrusting := proctest.Consumer(t, url, "cam").Start()
			connects(t, []string{"--nats", url, "--tlsca", ca})
			untrusting.Exits(1, "check --tlsca")
		})
	}
}

func TestTLSFirstOnAnOrdinaryServerIsNamed(t *testing.T) {
	t.Parallel()
	config, ca := tlsBlock(t, "timeout: 60")
	proctest.Consumer(t, newSite(t, config).url, "cam", "--tlsca", ca, "--tlsfirst").Start().Exits(1, "leave --tlsfirst out")
}

func TestServePrintsAUsableURLForAnyToken(t *testing.T) {
	t.Parallel()
	for _, token := range []string{"a,b", `$&+;= :/?#@%"é`} {
		server := proctest.Command(t, "penstock", "serve", "--listen", "127.0.0.1:0", "--token", token).Start()
		proctest.Eventually(t, "the server's URL", func() bool { return strings.Contains(server.Stdout(), "\n") })
		url := strings.TrimSpace(server.Stdout())
		if strings.ContainsAny(url, ",$&; ") {
			t.Errorf("a shell or a list would break %s", url)
		}
		connects(t, nil, "NATS_URL="+url)
	}
}

func TestAUserWithoutAPasswordIsAToken(t *testing.T) {
	t.Parallel()
	url := newSite(t, "authorization {token: sesame}").url
	connects(t, nil, "NATS_URL="+url, "NATS_USER=sesame")
	p := connects(t, []string{"--nats", url, "--user", "sesame"})
	if runtime.GOOS == "linux" {
		if shown, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.Cmd.Process.Pid)); err != nil || strings.Contains(string(shown), "sesame") {
			t.Errorf("the process list shows %q: %v", shown, err)
		}
	}
}

func TestContexts(t *testing.T) {
	t.Parallel()
	config, ca := tlsBlock(t, "handshake_first: true, timeout: 60")
	url, home := newSite(t, config+"authorization {user: me, password: hunter2}").url, filepath.Dir(ca)
	save := func(name, more string) string {
		return write(t, filepath.Join(home, ".config", "nats", "context", name+".json"),
			fmt.Sprintf(`{"description": "", "url": %q, "user": "me", "ca": "~/cert.pem", "tls_first": true, "jetstream_domain": "x", %s}`, url, more))
	}
	path := save("site", `"password": "hunter2"`)
	save("stale", `"password": "old"`)
	save("proxied", `"socks_proxy": "hunter2"`)
	save("broken", `"password": hunter2`)
	env := func(context string, more ...string) []string {
		return append([]string{"HOME=" + home, "XDG_CONFIG_HOME=", "NATS_CONTEXT=" + context}, more...)
	}

	neverSaid(t, proctest.Command(t, "producer", pattern()...).Env(env("site")...).Start().AwaitLog("waiting for consumers"), "embeds one")
	for _, variables := range [][]string{env("site"), env(path), env("stale", "NATS_PASSWORD=hunter2")} {
		proctest.Command(t, "consumer", "cam", "--frames", "1").Env(variables...).Start().Exits(0)
	}
	proctest.Command(t, "consumer", "cam", "--frames", "1", "--context", "site").Env(env("stale")...).Start().Exits(0)
	for context, cause := range map[string]string{"missing": "nats context ls", "broken": "invalid character", "proxied": "sets socks_proxy"} {
		neverSaid(t, proctest.Producer(t, url, pattern()...).Env(env(context)...).Start().Exits(2, context, cause), "hunter2")
	}
}
