//go:build linux

package faults

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestSecretsAreInNoLogTraceOrReport(t *testing.T) {
	t.Parallel()
	for _, link := range links {
		t.Run(link, func(t *testing.T) {
			t.Parallel()
			r, token := &rig{T: t, link: link}, rand.Text()
			r.url = strings.Replace(r.serve(fmt.Sprintf("authorization {token: %q}", token)).ClientURL(), "://", "://"+token+"@", 1)
			r.nc = r.connect(r.url)

			var mu sync.Mutex
			secrets, told := []string{token}, map[string]string{}
			collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
				body, _ := io.ReadAll(request.Body) // a process may be killed as it sends
				mu.Lock()
				defer mu.Unlock()
				told[request.URL.Path] += string(body)
			}))
			defer collector.Close()
			_, err := r.nc.Subscribe("penstock.>", func(m *nats.Msg) {
				mu.Lock()
				defer mu.Unlock()
				if m.Subject == r.control().Subject(control.VerbJoin) {
					secrets = append(secrets, secretsOf(m.Data)...)
				} else {
					told["NATS, outside a join"] += string(m.Data)
				}
			})
			testenv.NoError(r, err)
			testenv.NoError(r, r.nc.Flush())

			tracing := []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + collector.URL, "OTEL_TRACES_SAMPLER=always_on"}
			s := r.feed(r.newProducer("-", "--slots=8").Env(tracing...), small)
			c := r.tap(r.newConsumer("-", "--slots=4").Env(tracing...))
			s.flow(c)
			c.more(3)
			doomed := r.sink("--policy=drop", "--slots=4")
			doomed.more(1)
			r.awaitConsumers(2)
			doomed.Kill()
			s.AwaitLog("evicted")
			c.hasAll(s.end())
			testenv.NoError(r, r.nc.Flush())

			mu.Lock()
			defer mu.Unlock()
			if len(secrets) < 3 || !strings.Contains(told["/v1/traces"], "transfer") {
				t.Fatalf("nothing to look for or in: %d secrets, and %d bytes of traces", len(secrets), len(told["/v1/traces"]))
			}
			for _, p := range []*proctest.Process{s.Process, c.Process, doomed.Process} {
				report, _ := os.ReadFile(p.ReportFile()) // the killed one has none
				told["the log and report of "+nameOf(p)] = p.Log() + string(report)
			}
			for where, text := range told {
				for _, secret := range secrets {
					if strings.Contains(text, secret) {
						t.Errorf("%s has the secret %s", where, secret)
					}
				}
			}
		})
	}
}

// secretsOf returns what a join holds that is for the producer alone. A key is too short a number to look for
// by itself, and of no use without its address.
func secretsOf(join []byte) (secrets []string) {
	type region struct {
		Addr uint64 `json:",string"`
		Key  uint32
	}
	var j struct {
		Request struct {
			TokenHash     string `json:"token_sha256"`
			Ring, Records *region
		}
	}
	if json.Unmarshal(join, &j) != nil {
		return nil
	}
	if j.Request.Ring == nil {
		return []string{j.Request.TokenHash}
	}
	for _, r := range []*region{j.Request.Ring, j.Request.Records} {
		secrets = append(secrets, strconv.FormatUint(r.Addr, 10), strconv.FormatUint(r.Addr, 16), fmt.Sprint(`"key":`, r.Key), fmt.Sprint("key=", r.Key))
	}
	return secrets
}

func TestErrorsQuoteNoCredentials(t *testing.T) {
	t.Parallel()
	r := &rig{T: t}
	address := strings.TrimPrefix(r.serve(`authorization {user: me, password: right}`).ClientURL(), "nats://")
	_, _, seed := r.newKey(nkeys.PrefixByteUser)
	// A broken URL fails to parse, so it names no other host.
	for _, args := range [][]string{
		{"--nats=nats://me:hunter2@" + address},
		{"--nats=nats://hunter2@" + address + ",me:hunter2@" + address},
		{"--nats=nats://me:hunter2/hunter2@" + address},
		{"--nats=nats://me:hunter2%zzhunter2@" + address},
		{"--nats=nats://me:hunter2#hunter2@" + address},
		{"--nats=nats://me:hunter2,hunter2@" + address},
		{"--nats=" + address, "--user=me", "--password=hunter2"},
		{"--nats=" + address, "--token=hunter2"},
		{"--nats=" + address, "--nkey=" + string(seed)},
		{"--nats=" + address, "--creds=" + string(seed)},
		{"--nats=" + address, "--creds=" + r.file("user.creds", seed)},
		{"--help"},
	} {
		p := proctest.Command(t, "consumer", append(args, stream)...).Env("NATS_PASSWORD=hunter2").Start()
		if code := p.Wait(); (code == 0) != (args[0] == "--help") {
			t.Errorf("%s: exit code %d", args, code)
		}
		if text := p.Log() + p.Stdout(); strings.Contains(text, "hunter2") || strings.Contains(text, string(seed)) {
			t.Errorf("%s: it said %s", args, text)
		}
	}
}
