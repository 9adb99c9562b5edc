package rdma_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func (e end) wantMessage(t testing.TB, id uint64, imm uint32, length int) []byte {
	t.Helper()
	c, err := e.next()
	testenv.NoError(t, err)
	if c.Kind != rdma.Received || c.ID != id || c.Imm != imm || c.Len != length {
		t.Fatalf("completion %+v, want a message with id %d, immediate %d and %d bytes", c, id, imm, length)
	}
	return c.Data
}

// Each kind of send meets each kind of receive, while the queues wrap around.
func TestMessagesTakeReceivesInOrder(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		const size = 40_000
		a, b := pair(t, port, rdma.ConnConfig{SendDepth: 7, RecvDepth: 7, MaxCopy: 16, MaxReceive: 16, DirectReceive: true}, size)
		source, inbox := a.region.Bytes(), testenv.Must(b.domain.Alloc(size, rdma.Inbox))
		from := func(offset, n int) rdma.Buffer { return rdma.Buffer{Region: a.region, Offset: offset, Len: n} }
		into := func(offset, n int) rdma.Buffer { return rdma.Buffer{Region: inbox, Offset: offset, Len: n} }
		for i := range 3 {
			clear(inbox.Bytes())
			testenv.NoError(t, errors.Join(
				b.ReceiveInto(11, into(1, 30_000)), b.Expect(1), b.ReceiveInto(13, into(35_000, 9)), b.ReceiveInto(14, into(36_000, 9)), b.ReceiveInto(15, into(size, 0)),
				a.SendFrom(1, from(i, 20_001), 0x01020304), a.SendFrom(2, from(i, 16), 2), a.Send(3, []byte("copied")),
				a.Write(4, rdma.Write{Notify: true, Imm: 4}), a.SendFrom(5, from(0, 0), 5),
			))
			if data := b.wantMessage(t, 11, 0x01020304, 20_001); len(data) > 0 {
				t.Errorf("Wait copied %d bytes", len(data))
			}
			if data := b.wantMessage(t, 0, 2, 16); !bytes.Equal(data, source[i:][:16]) {
				t.Errorf("the copied message is %x", data)
			}
			b.wantMessage(t, 13, 0, 6)
			b.want(t, rdma.Notified, 14, 4)
			b.wantMessage(t, 15, 5, 0)
			for id, kind := range []rdma.Kind{rdma.Sent, rdma.Sent, rdma.Sent, rdma.Written, rdma.Sent} {
				a.want(t, kind, uint64(id+1), 0)
			}
			want := make([]byte, size)
			copy(want[1:], source[i:][:20_001])
			copy(want[35_000:], "copied")
			if !bytes.Equal(inbox.Bytes(), want) {
				t.Error("the inbox holds the wrong bytes")
			}
		}
		if inbox.Remote() != (rdma.Remote{}) {
			t.Error("an inbox has a key for peers")
		}
	})
}

func TestMessageLongerThanItsRegion(t *testing.T) {
	everywhere(t, func(t *testing.T, port *rdma.Port) {
		a, b := pair(t, port, rdma.ConnConfig{DirectReceive: true}, 200)
		testenv.NoError(t, b.ReceiveInto(1, rdma.Buffer{Region: b.region, Len: 100}))
		testenv.NoError(t, a.SendFrom(1, rdma.Buffer{Region: a.region, Len: 101}, 0))
		for _, e := range []end{a, b} {
			if _, err := e.next(); !errors.As(err, new(rdma.Status)) {
				t.Errorf("error = %v", err)
			}
		}
		if !bytes.Equal(b.region.Bytes()[100:], make([]byte, 100)) {
			t.Error("the message overran its buffer")
		}
	})
}

func TestBadMessagesPostNothing(t *testing.T) {
	fabric := verbstest.Install(t)
	fabric.NICs[0].Ports[0].Attr.MaxMessage = 1 << 16
	a, b := pair(t, open(t, ""), rdma.ConnConfig{SendDepth: 1, RecvDepth: 1, DirectReceive: true}, 1<<17)
	closed := testenv.Must(b.domain.Alloc(64, rdma.Inbox))
	testenv.NoError(t, closed.Close())
	for words, buffer := range map[string]rdma.Buffer{
		"no region":      {},
		"another domain": {Region: a.region},
		"closed":         {Region: closed},
		"offset -1":      {Region: b.region, Offset: -1},
		"-1 bytes":       {Region: b.region, Len: -1},
		"outside":        {Region: b.region, Offset: 1 << 17, Len: 1},
	} {
		wantError(t, b.SendFrom(1, buffer, 0), nil, words)
		wantError(t, b.ReceiveInto(1, buffer), nil, words)
	}
	from, into := rdma.Buffer{Region: a.region, Len: 1 << 16}, rdma.Buffer{Region: b.region, Len: 1 << 17}
	wantError(t, b.SendFrom(1, into, 0), nil, "limit of 65536")
	wantError(t, a.ReceiveInto(1, from), nil, "as an Inbox")
	plain := testenv.Must(b.domain.NewConn(rdma.ConnConfig{}))
	wantError(t, plain.ReceiveInto(1, into), nil, "DirectReceive")
	wantError(t, plain.SendFrom(1, into, 0), nil, "before Connect")

	testenv.NoError(t, errors.Join(b.ReceiveInto(7, into), a.SendFrom(1, from, 0)))
	wantError(t, b.ReceiveInto(8, into), rdma.ErrFull)
	wantError(t, a.SendFrom(2, from, 0), rdma.ErrFull)
	b.wantMessage(t, 7, 0, 1<<16)
}

// The mock NIC behaves as an mlx5 does, so it fails the test if a short message would make the CPU touch GPU memory. It also
// withholds each message until a flush.
func TestGPUMessagesOnMockNIC(t *testing.T) {
	for mode, register := range gpuRegistrations {
		t.Run(mode, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, _ *gpu.Device) {
				const size = 1 << 20
				fabric := verbstest.Install(t)
				device := fabric.AttachGPU(t, verbstest.GPUOptions{Withhold: true})
				source, inbox := alloc(t, device.Memory(), size).Span(), alloc(t, device.Memory(), size).Span()
				sent, want := make([]byte, size), make([]byte, size)
				testenv.Must(rand.NewChaCha8([32]byte{2}).Read(sent))
				cudatest.Write(t, source, sent)
				cudatest.Write(t, inbox, want)
				a, b := pair(t, open(t, ""), rdma.ConnConfig{MaxCopy: 64, DirectReceive: true, Flush: device.FlushRemoteWrites}, 1)
				from, into := testenv.Must(register(a.domain, source, rdma.Source)), testenv.Must(register(b.domain, inbox, rdma.Inbox))

				at := 3
				for i, n := range []int{1, 32, 33, 64, 65, 220, 4097, 900_000} {
					testenv.NoError(t, b.ReceiveInto(uint64(i), rdma.Buffer{Region: into, Offset: at, Len: size - at}))
					testenv.NoError(t, a.SendFrom(9, rdma.Buffer{Region: from, Offset: i, Len: n}, uint32(n)))
					b.wantMessage(t, uint64(i), uint32(n), n)
					a.want(t, rdma.Sent, 9, 0)
					at += copy(want[at:], sent[i:][:n]) + 1
					if !bytes.Equal(cudatest.Read(t, inbox), want) {
						t.Fatalf("after a message of %d bytes, the inbox holds the wrong bytes", n)
					}
				}
				if c := fabric.Counts(); c.Flushes != 8 || c.Inlined != 0 || c.Exposed != 1 {
					t.Errorf("counts %+v", c)
				}
			})
		})
	}
}

func TestFlushCoversABatchAndItsFailureHidesIt(t *testing.T) {
	verbstest.Install(t)
	flushes, flushErr := 0, error(nil)
	a, b := pair(t, open(t, ""), rdma.ConnConfig{MaxCopy: 1, MaxReceive: 1, Flush: func() error { flushes++; return flushErr }}, 1)
	notify := rdma.Write{Notify: true}
	testenv.NoError(t, errors.Join(b.Expect(4), a.Send(1, []byte{1}), a.Write(2, notify, notify)))
	a.want(t, rdma.Sent, 1, 0)
	a.want(t, rdma.Written, 2, 0)
	if b.wantMessage(t, 0, 0, 1); flushes != 0 {
		t.Errorf("%d flushes, with nothing in a region", flushes)
	}
	if n := testenv.Must(b.Wait(t.Context(), make([]rdma.Completion, 4))); n != 2 || flushes != 1 {
		t.Errorf("%d completions took %d flushes", n, flushes)
	}

	flushErr = errors.New("the GPU has gone")
	testenv.NoError(t, errors.Join(b.Expect(1), a.Write(3, notify, notify)))
	a.want(t, rdma.Written, 3, 0)
	b.wantFailure(t, flushErr, "flush")
	wantError(t, b.Expect(1), flushErr)
	flushErr = nil
	b.wantFailure(t, nil, "the GPU has gone") // and not the second notification, without the first
}
