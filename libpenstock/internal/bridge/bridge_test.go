package bridge

import (
	"bytes"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// These tests are for what needs a GPU, mock or real. Those in python/tests cover the rest.

const patience = time.Minute

func init() {
	cudatest.Register("penstock_pack", func(c *cudatest.Call) {
		out, in, n, size := c.Uint64(), c.Uint64(), uint64(c.Uint32()), uint64(c.Uint32())
		var lengths, strides [MaxDimensions]uint64
		for k := range lengths {
			lengths[k], strides[k] = c.Uint64(), c.Uint64()
		}
		for i := range n {
			at, rest := in, i
			for k := range lengths {
				at, rest = at+rest%lengths[k]*strides[k], rest/lengths[k]
			}
			copy(c.Bytes(out+i*size, int(size)), c.Bytes(at, int(size)))
		}
	})
}

// pair returns the two ends of a stream into a ring of one slot on the GPU.
func pair(t *testing.T) (*Publication, *Subscription) {
	nats := testenv.Must(natsd.Start(&server.Options{Host: "127.0.0.1"}))
	t.Cleanup(nats.Shutdown)
	url, noEnvironment := "nats="+nats.ClientURL(), func(string) string { return "" }
	p := testenv.Must(Publish("test", []string{url, "slots=16"}, noEnvironment))
	t.Cleanup(p.Close)
	s := testenv.Must(Subscribe("test", []string{url, "gpu=0", "slots=1"}, noEnvironment))
	t.Cleanup(s.Close)
	return p, s
}

func send(t *testing.T, p *Publication, a Array, stream uintptr) {
	t.Helper()
	testenv.NoError(t, p.Send([]Array{a}, stream, Header{}, patience))
}

func sendBytes(t *testing.T, p *Publication, data []byte) {
	t.Helper()
	held := cudatest.Alloc(t, gpu.Host, len(data))
	copy(held.Bytes(), data)
	send(t, p, Array{Addr: held.Addr(), GPU: -1}.flat(pipeline.Uint8, len(data)), 0)
}

func TestASlotWaitsForTheCallersStreams(t *testing.T) {
	for name, streams := range map[string]func(idle, busy uintptr) []uintptr{
		"one":     func(_, busy uintptr) []uintptr { return []uintptr{busy} },
		"several": func(idle, busy uintptr) []uintptr { return []uintptr{idle, busy, idle} },
		"any":     func(_, _ uintptr) []uintptr { return []uintptr{AnyStream} },
	} {
		t.Run(name, func(t *testing.T) {
			cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
				const want = "abcdefgh"
				delay := cudatest.Delay(t, d)
				cudatest.Stream(t, d) // the mock's handles start at 1, and to CUDA 1 and 2 are special
				idle, busy := cudatest.Stream(t, d), cudatest.Stream(t, d)
				seen := cudatest.Alloc(t, d.Memory(), len(want))
				p, s := pair(t)
				for i := range want {
					sendBytes(t, p, []byte{want[i]})
				}
				for i := range want {
					f := testenv.Must(s.Receive(patience))
					delay(busy)
					delay(busy)
					// Wrapped, the slot is foreign memory, and nothing but the fence orders its reuse.
					testenv.NoError(t, busy.Copy(seen.Slice(i, i+1), testenv.Must(d.Memory().Wrap(f.Array().Addr, 1)).Span()))
					f.Release(streams(idle.Handle(), busy.Handle()))
				}
				testenv.NoError(t, errors.Join(busy.Sync(t.Context()), p.End("", patience)))
				if got := cudatest.Read(t, seen); string(got) != want {
					t.Errorf("the slow stream read %q, not %q", got, want)
				}
				if _, err := s.Receive(patience); !errors.Is(err, io.EOF) {
					t.Errorf("after the last frame: %v", err)
				}
			})
		})
	}
}

func TestAFaultOnTheCallersStreamFailsTheSubscription(t *testing.T) {
	d := cudatest.Install(t).Device(t)
	stream, store := cudatest.Stream(t, d), cudatest.Load(t, d, "test_store")
	p, s := pair(t)
	sendBytes(t, p, []byte{1})
	f := testenv.Must(s.Receive(patience))
	testenv.NoError(t, stream.Launch(store, gpu.Grid{}, gpu.Int64(8), gpu.Int64(0)))
	f.Release([]uintptr{stream.Handle()})
	if _, err := s.Receive(patience); !errors.Is(err, gpu.ErrFault) {
		t.Errorf("after a fault: %v", err)
	}
}

func TestAnArrayOnTheGPUIsPackedAfterItsStreamsWork(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		data := make([]byte, 3*4*5*2)
		stream, delay := cudatest.Stream(t, d), cudatest.Delay(t, d)
		source, late := cudatest.Alloc(t, d.Memory(), len(data)), cudatest.Alloc(t, d.Memory(), len(data))
		p, s := pair(t)
		for round, c := range []struct {
			offset  uintptr
			strides [MaxDimensions]int
		}{
			{0, [MaxDimensions]int{40, 10, 2}},
			{0, [MaxDimensions]int{2, 6, 24}},     // transposed
			{88, [MaxDimensions]int{-40, 10, -2}}, // reversed
			{0, [MaxDimensions]int{0, 0, 4}},      // broadcast
		} {
			for i := range data {
				data[i] = byte(i + round)
			}
			cudatest.Write(t, source, data)
			delay(stream)
			testenv.NoError(t, stream.Copy(late, source))
			a := Array{Addr: late.Addr() + c.offset, Type: pipeline.Uint16, Rank: 3, Shape: [MaxDimensions]int{3, 4, 5}, Strides: c.strides}
			send(t, p, a, stream.Handle())

			var want []byte
			for i := range 3 * 4 * 5 {
				at := int(c.offset) + i/20*c.strides[0] + i/5%4*c.strides[1] + i%5*c.strides[2]
				want = append(want, data[at:at+2]...)
			}
			f := testenv.Must(s.Receive(patience))
			if got := cudatest.Read(t, f.Data()); !bytes.Equal(got, want) {
				t.Errorf("strides %v: got %v, want %v", c.strides[:3], got, want)
			}
			f.Release(nil)
		}
	})
}

func TestAnArrayNeverReachesPastItsFrame(t *testing.T) {
	whole := arrayOf(pipeline.Format{Type: pipeline.Float32, Shape: []int{4, 3}, Size: 48}, gpu.Host)
	data := make([]byte, 48)
	for n, want := range map[int]Array{
		48: {Type: pipeline.Float32, Rank: 2, Shape: [MaxDimensions]int{4, 3}, Strides: [MaxDimensions]int{12, 4}},
		24: {Type: pipeline.Float32, Rank: 2, Shape: [MaxDimensions]int{2, 3}, Strides: [MaxDimensions]int{12, 4}},
		20: Array{}.flat(pipeline.Float32, 20),
		7:  Array{}.flat(pipeline.Uint8, 7),
	} {
		want.Addr, want.GPU = hostmem.Addr(data), -1
		if got := whole.over(gpu.WrapBytes(data[:n]).Span()); got != want {
			t.Errorf("%d bytes: got %v, want %v", n, got, want)
		}
	}
}
