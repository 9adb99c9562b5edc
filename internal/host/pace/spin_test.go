package pace

import (
	"context"
	"errors"
	"runtime"
	"testing"
	"time"
)

func TestABusyPacerSpinsOnlyWithCoresToSpare(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for cores, wantSpin := range map[int]bool{3: false, 4: true} {
		runtime.GOMAXPROCS(cores)
		if got := spin(t.Context(), time.Now()); got != wantSpin {
			t.Errorf("with %d cores, spinning is %v", cores, got)
		}
	}
}

func TestABusyPacerIsNeverEarlyAndEndsWithItsContext(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	p := New(200)
	defer p.Close()
	p.BusyWait()
	for range 3 {
		if due, err := p.Wait(t.Context()); err != nil || time.Until(due) > 0 || p.fine != nil {
			t.Fatalf("it returned %v, %v early, with the alarm %v", err, time.Until(due), p.fine)
		}
	}
	slow := New(0.001)
	slow.BusyWait()
	_, _ = slow.Wait(t.Context()) // the first tick is due at once
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, err := slow.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}
