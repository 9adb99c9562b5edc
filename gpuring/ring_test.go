package gpuring_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func newRing(t testing.TB, m gpu.Memory, slots, size int) *gpuring.Ring {
	r := testenv.Must(gpuring.New(m, slots, size))
	t.Cleanup(r.Close)
	return r
}

func isStale(f func()) (stale bool) {
	defer func() {
		err, _ := recover().(error)
		stale = errors.Is(err, gpuring.ErrStale)
	}()
	f()
	return false
}

// The model is a list of live leases: a slot can be claimed exactly when none is on it, and every
// lease that was ever released stays stale, whoever holds its slot now.
func TestAgainstModel(t *testing.T) {
	testenv.Seed(t)
	rapid.Check(t, func(t *rapid.T) {
		slots, done := rapid.IntRange(1, 5).Draw(t, "slots"), 0
		layout := testenv.Must(gpuring.NewLayout(slots, 1))
		r := testenv.Must(gpuring.Wrap(gpu.WrapBytes(make([]byte, layout.Bytes())), layout, func() { done++ }))
		var live, released []gpuring.Lease
		stamps, stamp := map[int]byte{}, byte(0)
		pick := func(t *rapid.T, from []gpuring.Lease) int {
			if len(from) == 0 {
				t.Skip()
			}
			return rapid.IntRange(0, len(from)-1).Draw(t, "lease")
		}
		t.Repeat(map[string]func(*rapid.T){
			"claim": func(t *rapid.T) {
				held := map[int]bool{}
				for _, l := range live {
					held[l.Slot()] = true
				}
				c, ok := r.TryClaim()
				if ok != (len(held) < slots) || ok && held[c.Slot()] {
					t.Fatalf("claimed: %v, with %v held of %d", ok, held, slots)
				}
				if ok {
					stamp++
					c.Data().Bytes()[0], stamps[c.Slot()] = stamp, stamp
					live = append(live, c.Lease(1, nil))
					if !isStale(func() { c.Data() }) || !isStale(func() { c.Discard(nil) }) {
						t.Fatal("a claim still works after it became a lease")
					}
				}
			},
			"retain": func(t *rapid.T) { live = append(live, live[pick(t, live)].Retain()) },
			"release": func(t *rapid.T) {
				i := pick(t, live)
				live[i].Release(nil)
				released = append(released, live[i])
				live = slices.Delete(live, i, i+1)
			},
			"misuse": func(t *rapid.T) {
				l := released[pick(t, released)]
				if !isStale(func() { l.Release(nil) }) || !isStale(func() { l.Data() }) || !isStale(func() { l.Retain() }) {
					t.Fatal("a released lease still works")
				}
			},
			"": func(t *rapid.T) {
				for _, l := range live {
					if got := l.Data().Bytes()[0]; got != stamps[l.Slot()] {
						t.Fatalf("slot %d holds %d, not %d", l.Slot(), got, stamps[l.Slot()])
					}
				}
			},
		})
		r.Close()
		for _, l := range live {
			if done != 0 {
				t.Fatal("the memory was given up under a lease")
			}
			l.Release(nil)
		}
		r.Close()
		if done != 1 {
			t.Fatalf("done was called %d times", done)
		}
	})
}

// A lost wake-up would hang this, and a slot given out twice would fail it.
func TestManyWritersAndReaders(t *testing.T) {
	const writers, each = 6, 5000
	r := newRing(t, gpu.Host, 3, 1)
	var inUse [3]atomic.Bool
	var read atomic.Int64
	var writing, reading sync.WaitGroup
	for w := range writers {
		writing.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(w)))
			for sent := 0; sent < each; {
				ctx, cancel := context.WithCancel(t.Context())
				if random.IntN(4) == 0 {
					go cancel()
				}
				if c, err := r.Claim(ctx); err == nil {
					if inUse[c.Slot()].Swap(true) {
						t.Error("a slot was claimed while in use")
					}
					if err := c.Commit(1, nil); err != nil {
						t.Error(err)
					}
					sent++
				}
				cancel()
			}
		})
		reading.Go(func() {
			for {
				l, err := r.Lease(t.Context())
				if err != nil {
					if !errors.Is(err, io.EOF) {
						t.Error(err)
					}
					return
				}
				other := l.Retain()
				reading.Go(func() { other.Release(nil) })
				read.Add(1)
				inUse[l.Slot()].Store(false)
				l.Release(nil)
			}
		})
	}
	writing.Wait()
	r.Close()
	reading.Wait()
	if read.Load() != writers*each {
		t.Errorf("read %d of %d", read.Load(), writers*each)
	}
	if _, err := r.Claim(t.Context()); !errors.Is(err, gpuring.ErrClosed) {
		t.Errorf("a claim on a closed ring: %v", err)
	}
}

func TestSlotWaitsForStreams(t *testing.T) {
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		const size, laps = 1 << 16, 6
		r := newRing(t, d.Memory(), 1, size)
		writer, reader := cudatest.Stream(t, d), cudatest.Stream(t, d)
		in, out := cudatest.Alloc(t, d.Pinned(), laps*size), cudatest.Alloc(t, d.Pinned(), laps*size)
		delay := cudatest.Delay(t, d)
		for i := range laps {
			from := in.Slice(i*size, (i+1)*size)
			copy(from.Bytes(), bytes.Repeat([]byte{byte(i + 1)}, size))
			c := testenv.Must(r.Claim(t.Context()))
			if i%2 == 0 { // the reader must wait for a slow writer, and the next writer for a slow reader
				delay(writer)
			}
			err := writer.Copy(c.Data(), from)
			l := c.Lease(size, writer)
			err = errors.Join(err, reader.After(l.Ready()))
			if i%2 == 1 {
				delay(reader)
			}
			if err := errors.Join(err, reader.Copy(out.Slice(i*size, (i+1)*size), l.Data())); err != nil {
				t.Fatal(err)
			}
			l.Release(reader)
		}
		if err := reader.Sync(t.Context()); err != nil || !bytes.Equal(in.Bytes(), out.Bytes()) {
			t.Errorf("the frames differ (%v)", err)
		}
	})
}

func TestLimits(t *testing.T) {
	for text, l := range map[string][2]int{"1 GiB": {2, 1<<30 + 1}, "1 byte": {2, 0}, "4096": {4097, 1}, "fewer slots": {4096, 1 << 30}} {
		if _, err := gpuring.New(gpu.Host, l[0], l[1]); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%d slots of %d bytes: %v", l[0], l[1], err)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	r := newRing(t, gpu.Host, 1, 8)
	if n := testing.AllocsPerRun(1000, func() {
		if err := testenv.Must(r.Claim(t.Context())).Commit(8, nil); err != nil {
			t.Fatal(err)
		}
		l := testenv.Must(r.Lease(t.Context()))
		l.Retain().Release(nil)
		l.Release(nil)
	}); n != 0 {
		t.Errorf("%v allocations a frame", n)
	}
}

func TestACommitAfterCloseGivesTheSlotBack(t *testing.T) {
	buffer, done := gpu.WrapBytes(make([]byte, 8)), false
	r := testenv.Must(gpuring.Wrap(buffer, testenv.Must(gpuring.NewLayout(1, 8)), func() { done = true }))
	c := testenv.Must(r.Claim(t.Context()))
	r.Close()
	if err := c.Commit(8, nil); !errors.Is(err, gpuring.ErrClosed) || !done {
		t.Errorf("Commit returned %v; memory given up: %v", err, done)
	}
}

func TestOnFreeDecidesWhetherAWaitingClaimWakes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		freed, takes := false, true
		r := testenv.Must(gpuring.Wrap(gpu.WrapBytes(make([]byte, 512)), testenv.Must(gpuring.NewLayout(2, 8)), func() { freed = true }))
		first, second := testenv.Must(r.Claim(t.Context())), testenv.Must(r.Claim(t.Context()))
		r.OnFree(func() bool { return takes })
		waiter := make(chan gpuring.Claim, 1)
		go func() { waiter <- testenv.Must(r.Claim(t.Context())) }()
		synctest.Wait()

		first.Discard(nil)
		second.Discard(nil)
		first, _ = r.TryClaim()
		synctest.Wait()
		second, ok := r.TryClaim()
		if !ok || len(waiter) > 0 {
			t.Fatal("the waiting claim took a slot that was left for TryClaim")
		}
		takes = false
		first.Discard(nil)
		first = <-waiter

		takes = true
		r.Close()
		first.Discard(nil)
		second.Discard(nil)
		if !freed {
			t.Error("the closed ring's memory was not given up")
		}
	})
}
