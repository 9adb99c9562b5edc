package locallink

import (
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// GatherAtAnyRate makes every stream dense for the rest of the test.
func GatherAtAnyRate(t *testing.T) {
	frames, slots := denseFrames, denseSlots
	denseFrames, denseSlots = 1<<62, 1
	allowGatherers(t, 2)
	t.Cleanup(func() { denseFrames, denseSlots = frames, slots })
}

func allowGatherers(t *testing.T, n int32) {
	old := gatherers.Swap(n)
	t.Cleanup(func() {
		if left := gatherers.Swap(old); left != n {
			t.Errorf("%d consumers are still counted as gathering", n-left)
		}
	})
}

// A countedBell stands for the socket, and counts the system calls.
type countedBell struct {
	syscall.RawConn
	rings  int
	onRing func()
}

func (b *countedBell) Control(func(uintptr)) error {
	if b.rings++; b.onRing != nil {
		b.onRing()
	}
	return nil
}

// endsAt returns the two ends of a shared queue, with no goroutines. The consumer has measured the time for each frame.
func endsAt(t *testing.T, perFrame time.Duration, slots int) (*receiver, *sender, *countedBell) {
	layout := gpuring.Layout{Slots: slots}
	queue, socket := newSharedQueue(make([]byte, queueSize(layout, 0)), layout), &countedBell{}
	r := &receiver{queue: queue, bell: &bell{socket: socket}, mailBuffer: 1}
	r.spinner.perFrame, r.spinner.since = perFrame, time.Now().Add(time.Hour)
	r.followRate(0)
	t.Cleanup(r.stopGathering)
	return r, &sender{queue: queue, mail: mailReader{buffer: 2}}, socket
}

func TestOnlyADenseStreamWithADeepRingGathers(t *testing.T) {
	allowGatherers(t, 1)
	gathers := func(perFrame time.Duration, slots int) bool {
		_, s, _ := endsAt(t, perFrame, slots)
		return s.CanGather()
	}
	if gathers(10*time.Microsecond, 1024) || gathers(time.Microsecond, 32) {
		t.Error("100,000 frames a second, or a ring of 32, gathers")
	}
	first, s, _ := endsAt(t, time.Microsecond, 1024)
	if !s.CanGather() || gathers(time.Microsecond, 1024) {
		t.Error("with a core for one stream, that is not how many gather")
	}
	first.spinner.perFrame = time.Millisecond
	if first.followRate(0); s.CanGather() || !gathers(time.Microsecond, 1024) {
		t.Error("a stream that has slowed down keeps its core")
	}
}

// The producer does for each frame what a session with a lossless consumer does.
func TestCreditsTakeNoSystemCallWhileBothEndsAreAwake(t *testing.T) {
	allowGatherers(t, 1)
	for perFrame, want := range map[time.Duration]int{time.Microsecond: 0, time.Millisecond: 1000} {
		r, s, socket := endsAt(t, perFrame, 64)
		for n := range 1000 {
			testenv.Must(s.Collect(true))
			r.Post([]byte{byte(n)})
			if got := testenv.Must(s.Collect(false)); len(got) != 1 || got[0] != byte(n) {
				t.Fatalf("credit %d came as %v", n, got)
			}
		}
		if socket.rings != want {
			t.Errorf("with a frame each %v, 1,000 credits took %d system calls, want %d", perFrame, socket.rings, want)
		}
	}
}

func TestAGatheringConsumerWakesAProducerThatLeavesItsCredits(t *testing.T) {
	allowGatherers(t, 1)
	r, s, socket := endsAt(t, time.Microsecond, 64)
	testenv.Must(s.Collect(true))
	r.Post([]byte{1})
	testenv.Must(s.Collect(false)) // that took no wake-up, so the request stands
	for range 20 {
		r.Post([]byte{2})
	}
	if socket.rings != 1 {
		t.Errorf("%d wake-ups for one request", socket.rings)
	}
}

func TestAConsumerStopsGatheringAndThenWakesTheProducer(t *testing.T) {
	allowGatherers(t, 1)
	r, s, socket := endsAt(t, time.Microsecond, 64)
	socket.onRing = func() {
		if s.CanGather() {
			t.Error("the producer could open another batch after its wake-up")
		}
	}
	if r.awaitBatch(0) || socket.rings != 1 {
		t.Errorf("no frame came, and there were %d wake-ups", socket.rings)
	}
}
