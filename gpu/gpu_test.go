package gpu_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func panicText(f func()) (text string) {
	defer func() { text = fmt.Sprint(recover()) }()
	f()
	return ""
}

func TestCopiesBetweenMemories(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		memories := []gpu.Memory{gpu.Host, d.Pinned(), d.Memory()}
		for i, from := range memories {
			for j, to := range memories {
				want := bytes.Repeat([]byte{1, byte(i), byte(j)}, 3333)
				src, dst := cudatest.Alloc(t, from, 10007).Slice(3, 3+len(want)), cudatest.Alloc(t, to, 10007).Slice(5, 5+len(want))
				cudatest.Write(t, src, want)
				testenv.NoError(t, gpu.Copy(dst, src))
				if !bytes.Equal(cudatest.Read(t, dst), want) {
					t.Errorf("a copy from %v to %v differs", from, to)
				}
				if gpu.Copy(dst.Slice(0, 10), src) == nil {
					t.Errorf("a copy from %v overran %v", from, to)
				}
			}
		}
	})
}

// Each goroutine ends while locked to its thread, so every round starts on threads that have no context.
func TestGoroutinesChangeThreads(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		store := cudatest.Load(t, d, "test_store")
		var wg sync.WaitGroup
		for g := range 8 {
			s, word, result := cudatest.Stream(t, d), cudatest.Alloc(t, d.Memory(), 8), cudatest.Alloc(t, d.Pinned(), 8)
			wg.Go(func() {
				for i := range 50 {
					value := int64(g<<32 | i)
					for _, step := range []func() error{
						func() error { return s.Launch(store, gpu.Grid{}, gpu.Pointer(word), gpu.Int64(value)) },
						func() error { return s.Copy(result, word) },
						func() error { return s.Sync(t.Context()) },
					} {
						done := make(chan error)
						go func() { runtime.LockOSThread(); done <- step() }()
						if err := <-done; err != nil {
							t.Error(err)
						}
					}
					if got := int64(binary.LittleEndian.Uint64(result.Bytes())); got != value {
						t.Errorf("got %x, want %x", got, value)
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestEventsOrderStreams(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		a, b, store := cudatest.Stream(t, d), cudatest.Stream(t, d), cudatest.Load(t, d, "test_store")
		word, result := cudatest.Alloc(t, d.Memory(), 8), cudatest.Alloc(t, d.Pinned(), 8)
		cudatest.Write(t, word, make([]byte, 8))
		cudatest.Delay(t, d)(a)
		testenv.NoError(t, a.Launch(store, gpu.Grid{}, gpu.Pointer(word), gpu.Int64(7)))
		stored, notified := a.Record(), make(chan error, 1)
		stored.Notify(func(err error) { notified <- err })
		testenv.NoError(t, errors.Join(b.After(stored), b.Copy(result, word), b.Sync(t.Context()), <-notified))
		if result.Bytes()[0] != 7 || !stored.Done() {
			t.Errorf("the copy read %d, and the store is done: %v", result.Bytes()[0], stored.Done())
		}
		testenv.NoError(t, a.Close())
		testenv.NoError(t, stored.Wait(t.Context()))
	})
}

func TestWaitEndsWithItsContext(t *testing.T) {
	d := cudatest.Install(t).Device(t)
	first, second := cudatest.Stream(t, d), cudatest.Stream(t, d)
	resume := cudatest.Hold(t, first)
	testenv.NoError(t, second.After(first.Record()))
	cudatest.Delay(t, d)(second)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := second.Sync(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	if a, b := fmt.Sprintln(first.Unfinished()), fmt.Sprintln(second.Unfinished()); a != "hold false\n" || b != "test_delay true\n" {
		t.Errorf("unfinished: %q, and %q behind it", a, b)
	}
	resume()
	testenv.NoError(t, second.Sync(t.Context()))
}

func TestClosedHandlesNeverReachTheDriver(t *testing.T) {
	d := cudatest.Install(t).Device(t)
	cudatest.Register("idle", func(*cudatest.Call) {})
	module, err := d.LoadPTX(".version 6.3 .entry idle()")
	testenv.NoError(t, err)
	k, err := module.Kernel("idle")
	testenv.NoError(t, err)
	s := cudatest.Stream(t, d)
	timer, err := s.NewTimer()
	testenv.NoError(t, err)
	testenv.NoError(t, errors.Join(module.Close(), module.Close(), timer.Close(), timer.Close()))
	_, find := module.Kernel("idle")
	_, elapsed := timer.Elapsed()
	for _, err := range []error{find, s.Launch(k, gpu.Grid{}), timer.Start(), elapsed} {
		if err == nil || !strings.Contains(err.Error(), "is closed") {
			t.Errorf("got %v", err)
		}
	}
}

func TestSharedMemory(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		for _, m := range []gpu.Memory{gpu.Host, d.Memory()} {
			owner, err := m.AllocShared(5000)
			testenv.NoError(t, err)
			other, err := m.Import(owner.File(), 5000)
			testenv.NoError(t, err)
			cudatest.Write(t, other.Span().Slice(4990, 5000), []byte("0123456789"))
			if got := cudatest.Read(t, owner.Span().Slice(4990, 5000)); string(got) != "0123456789" || owner.Span().Addr() == other.Span().Addr() {
				t.Errorf("%v: the owner reads %q", m, got)
			}
			testenv.NoError(t, errors.Join(other.Free(), owner.Free()))
		}
	})
}

func TestAReadOnlyImportSeesTheOwnersWrites(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		for _, m := range []gpu.Memory{gpu.Host, d.Memory()} {
			owner := testenv.Must(m.AllocShared(5000))
			reader := testenv.Must(m.ImportReadOnly(owner.File(), 5000))
			cudatest.Write(t, owner.Span().Slice(4990, 5000), []byte("0123456789"))
			testenv.NoError(t, owner.Free()) // the mapping keeps the memory
			if got := cudatest.Read(t, reader.Span().Slice(4990, 5000)); string(got) != "0123456789" {
				t.Errorf("%v: the reader finds %q", m, got)
			}
			testenv.NoError(t, reader.Free())
		}
	})
}

// On a real GPU the fault would spoil the process.
func TestAWriteToAReadOnlyImportFaults(t *testing.T) {
	d := cudatest.Install(t).Device(t)
	owner := testenv.Must(d.Memory().AllocShared(4096))
	t.Cleanup(func() { testenv.NoError(t, owner.Free()) })
	reader := testenv.Must(d.Memory().ImportReadOnly(owner.File(), 4096))
	t.Cleanup(func() { _ = reader.Free() }) // the fault has broken the context
	if err := gpu.Copy(reader.Span(), gpu.WrapBytes([]byte("x")).Span()); err == nil {
		t.Error("a copy into it succeeded")
	}
	s, store := cudatest.Stream(t, d), cudatest.Load(t, d, "test_store")
	if err := errors.Join(s.Launch(store, gpu.Grid{}, gpu.Pointer(reader.Span()), gpu.Int64(1)), s.Sync(t.Context())); !errors.Is(err, gpu.ErrFault) {
		t.Errorf("a kernel's write gave %v", err)
	}
}

func TestWrappedMemoryStaysItsOwners(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		owner := cudatest.Alloc(t, d.Memory(), 3*4096)
		wrapped, err := d.Memory().Wrap(owner.Addr()+4, 5000)
		testenv.NoError(t, err)
		cudatest.Write(t, wrapped.Span(), []byte("abc"))
		file, offset, err := wrapped.ExportDMABuf()
		testenv.NoError(t, err)
		testenv.NoError(t, errors.Join(file.Close(), wrapped.Free()))
		if got := cudatest.Read(t, owner.Slice(4, 7)); string(got) != "abc" || offset != 4 {
			t.Errorf("the owner reads %q, and the dma-buf's offset is %d", got, offset)
		}
	})
}

func TestMistakesAreExplained(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		freed := cudatest.Alloc(t, gpu.Host, 8)
		testenv.NoError(t, freed.Buffer().Free())
		second := func(_ any, err error) string { return fmt.Sprint(err) }
		for want, got := range map[string]string{
			"the CPU cannot touch": panicText(func() { cudatest.Alloc(t, d.Memory(), 8).Bytes() }),
			"a kernel cannot":      panicText(func() { gpu.Pointer(cudatest.Alloc(t, gpu.Host, 8)) }),
			"freed":                panicText(func() { freed.Bytes() }),
			"is free":              second(d.Memory().Alloc(1 << 42)),
			"must be positive":     second(d.Memory().Alloc(0)),
			"PTX":                  second(d.LoadPTX("nonsense")),
			"there is no GPU 99":   second(gpu.Open(99)),
		} {
			if !strings.Contains(got, want) {
				t.Errorf("want %q, got %q", want, got)
			}
		}
	})
}

func TestFlushOnlyWhereNeeded(t *testing.T) {
	for ordering, want := range map[int]int{0: 1, cuda.OrderedForOwner: 0} {
		mock, flushes := cudatest.Install(t), 0
		mock.Attributes[cuda.WriteOrdering], mock.OnFlush = ordering, func() { flushes++ }
		testenv.NoError(t, mock.Device(t).FlushRemoteWrites())
		if flushes != want {
			t.Errorf("ordering %d: %d flushes", ordering, flushes)
		}
	}
}

func TestOpenUUIDOpensOnlyThatGPU(t *testing.T) {
	mock := cudatest.Install(t)
	mock.GPUs = 3
	d := testenv.Must(gpu.OpenUUID("GPU-00000000-0000-0000-0000-000000000002"))
	if n := testenv.Must(gpu.Count()); n != 3 || d.Info().Index != 2 || fmt.Sprint(mock.Contexts()) != "[2]" {
		t.Errorf("opened %v of %d, and the GPUs %v have contexts", d, n, mock.Contexts())
	}
	if _, err := gpu.OpenUUID("GPU-other"); !strings.Contains(fmt.Sprint(err), "is not visible") {
		t.Errorf("an unknown UUID: %v", err)
	}
}

func TestCallbacksRunInTheOrderOfTheirEvents(t *testing.T) {
	s := cudatest.Stream(t, cudatest.Install(t).Device(t))
	resume := cudatest.Hold(t, s)
	s.Handle() // so that each Record makes an event
	events, order := []gpu.Event{s.Record(), s.Record(), s.Record()}, make(chan int, 3)
	for _, i := range []int{2, 0, 1} {
		events[i].Notify(func(error) { order <- i })
	}
	resume()
	if got := fmt.Sprint(<-order, <-order, <-order); got != "0 1 2" {
		t.Errorf("the order is %s", got)
	}
}

func TestGPUDescribesItself(t *testing.T) {
	d := cudatest.Real(t)
	info := d.Info()
	t.Logf("%+v", info)
	if info.Name == "" || len(info.UUID) != 40 || strings.Count(info.PCIAddress, ":") != 2 || info.Compute < 30 || info.Bytes < 1<<28 {
		t.Error("the description is incomplete")
	}
	testenv.NoError(t, d.FlushRemoteWrites())
}

func TestCloseLeavesNoEventWaiting(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		span := cudatest.Alloc(t, d.Memory(), 16)
		for range 50 {
			s, err := d.NewStream()
			testenv.NoError(t, err)
			s.Handle() // so that each Record makes an event
			var wg sync.WaitGroup
			wg.Go(func() {
				for range 20 {
					if err := s.Record().Wait(t.Context()); err != nil {
						t.Error(err)
					}
				}
			})
			testenv.NoError(t, s.Close())
			wg.Wait()
			if s.Copy(span.Slice(0, 8), span.Slice(8, 16)) == nil {
				t.Fatal("a closed stream took a copy")
			}
		}
	})
}
