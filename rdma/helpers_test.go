package rdma_test

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience ends a hung test. It times nothing.
const patience = time.Minute

// get is for set-up that has no reason to fail.
func get[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func wantError(t testing.TB, err, is error, words ...string) {
	t.Helper()
	if err == nil || is != nil && !errors.Is(err, is) {
		t.Fatalf("error = %v, want %v %q", err, is, words)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			t.Errorf("error %q does not say %q", err, w)
		}
	}
}

func open(t testing.TB, name string) *rdma.Port {
	t.Helper()
	port, err := rdma.Open(name)
	if err != nil {
		testenv.Missing(t, testenv.Verbs, err)
	}
	t.Cleanup(func() { testenv.NoError(t, port.Close()) })
	return port
}

// everywhere runs a test on the double, as RoCE and as InfiniBand, and on this machine's own port.
func everywhere(t *testing.T, test func(*testing.T, *rdma.Port)) {
	t.Run("double", func(t *testing.T) {
		verbstest.Install(t)
		test(t, open(t, ""))
	})
	t.Run("double-infiniband", func(t *testing.T) {
		verbstest.Install(t, verbstest.NewInfiniBandCard("double0", 7))
		test(t, open(t, ""))
	})
	t.Run("verbs", func(t *testing.T) { test(t, open(t, "")) })
}

// An end is a connection and a region, in a domain of their own.
type end struct {
	*rdma.Conn
	domain *rdma.Domain
	region *rdma.Region
}

func newEnd(port *rdma.Port, config rdma.ConnConfig, size int, use rdma.Use) end {
	domain := get(port.NewDomain())
	return end{get(domain.NewConn(config)), domain, get(domain.Alloc(size, use))}
}

// pair connects a source of random bytes to a zeroed target.
func pair(t testing.TB, port *rdma.Port, config rdma.ConnConfig, size int) (from, to end) {
	t.Helper()
	from, to = newEnd(port, config, size, rdma.Source), newEnd(port, config, size, rdma.Target)
	get(rand.NewChaCha8([32]byte{1}).Read(from.region.Bytes()))
	connect(t, from.Conn, to.Conn)
	return from, to
}

func connect(t testing.TB, a, b *rdma.Conn) {
	t.Helper()
	testenv.NoError(t, a.Connect(viaJSON(b.Endpoint())))
	testenv.NoError(t, b.Connect(viaJSON(a.Endpoint())))
}

func viaJSON[T any](v T) (out T) {
	get(0, json.Unmarshal(get(json.Marshal(v)), &out))
	return out
}

func (e end) next() (rdma.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var c [1]rdma.Completion
	_, err := e.Wait(ctx, c[:])
	return c[0], err
}

func (e end) want(t testing.TB, kind rdma.Kind, id uint64, imm uint32) []byte {
	t.Helper()
	c, err := e.next()
	testenv.NoError(t, err)
	if c.Kind != kind || c.ID != id || c.Imm != imm {
		t.Fatalf("completion %+v, want kind %d, id %d, immediate %d", c, kind, id, imm)
	}
	return c.Data
}

func (e end) wantFailure(t testing.TB, is error, words ...string) {
	t.Helper()
	_, err := e.next()
	wantError(t, err, is, words...)
}
