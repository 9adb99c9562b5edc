package rdma_test

import (
	"context"
	"encoding/json"
	"errors"
	"log"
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

// waitTimeout only ends a hung test, and measures nothing.
const waitTimeout = time.Minute

// exampleT lets an example, which has no *testing.T, install the mock NIC.
type exampleT struct {
	testing.TB
	cleanup func()
}

func (t *exampleT) Cleanup(f func())                { t.cleanup = f }
func (*exampleT) Errorf(format string, args ...any) { log.Fatalf(format, args...) }

// useMockNIC replaces libibverbs with one mock NIC until restore is called.
func useMockNIC() (restore func()) {
	t := new(exampleT)
	verbstest.Install(t, verbstest.NewNIC("mlx5_0", "192.0.2.1"))
	return t.cleanup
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

// everywhere runs a test on the mock NIC, as RoCE and as InfiniBand, and on this machine's own port.
func everywhere(t *testing.T, test func(*testing.T, *rdma.Port)) {
	t.Run("mock", func(t *testing.T) {
		verbstest.Install(t)
		test(t, open(t, ""))
	})
	t.Run("mock-infiniband", func(t *testing.T) {
		verbstest.Install(t, verbstest.NewInfiniBandNIC("mock0", 7))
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
	domain := testenv.Must(port.NewDomain())
	return end{testenv.Must(domain.NewConn(config)), domain, testenv.Must(domain.Alloc(size, use))}
}

// pair connects a source of random bytes to a zeroed target.
func pair(t testing.TB, port *rdma.Port, config rdma.ConnConfig, size int) (from, to end) {
	t.Helper()
	from, to = newEnd(port, config, size, rdma.Source), newEnd(port, config, size, rdma.Target)
	testenv.Must(rand.NewChaCha8([32]byte{1}).Read(from.region.Bytes()))
	connect(t, from.Conn, to.Conn)
	return from, to
}

func connect(t testing.TB, a, b *rdma.Conn) {
	t.Helper()
	testenv.NoError(t, a.Connect(viaJSON(b.Endpoint())))
	testenv.NoError(t, b.Connect(viaJSON(a.Endpoint())))
}

func viaJSON[T any](v T) (out T) {
	check(json.Unmarshal(testenv.Must(json.Marshal(v)), &out))
	return out
}

func (e end) next() (rdma.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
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
