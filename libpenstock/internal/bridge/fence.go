package bridge

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/host/nap"
)

// AnyStream stands for all the streams of a GPU's primary context.
const AnyStream = ^uintptr(0)

// A fence waits for the work that other libraries have enqueued on a GPU.
//
// Package gpu cannot do this. Its events belong to its own streams, and it relies on their finishing in order. Another
// library may destroy a stream, and CUDA may then reuse the handle. So each wait here has a CUDA event of its own.
type fence struct {
	ctx cuda.Context

	mu      sync.Mutex
	spare   []cuda.Event
	added   []wait
	polling bool
}

type wait struct {
	event cuda.Event
	done  func(error)
}

var fences sync.Map // by *gpu.Device, which lasts as long as the process

func fenceOf(device *gpu.Device) (*fence, error) {
	if f, ok := fences.Load(device); ok {
		return f.(*fence), nil
	}
	driver, err := cuda.Load()
	if err != nil {
		return nil, err
	}
	ctx, err := driver.Open(device.Info().Index)
	if err != nil {
		return nil, err
	}
	f, _ := fences.LoadOrStore(device, &fence{ctx: ctx})
	return f.(*fence), nil
}

// after calls done once, when the work so far on the stream has finished or failed. It may do so before returning.
func (f *fence) after(stream uintptr, done func(error)) {
	event, err := f.event()
	if err != nil {
		done(err)
		return
	}
	w := wait{event, done}
	switch stream {
	case AnyStream:
		err = f.ctx.RecordAll(event)
		if e, ok := errors.AsType[*cuda.Error](err); ok && e.Code == cuda.NotSupported {
			go func() { f.finish(w, f.ctx.SyncAll()) }()
			return
		}
	case uintptr(cuda.PerThreadStream): // it may be another thread's; the legacy stream waits for every thread's
		err = f.ctx.Record(event, cuda.LegacyStream)
	default:
		err = f.ctx.Record(event, cuda.Stream(stream))
	}
	if err != nil {
		f.finish(w, err)
	} else if !f.tryFinish(w) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.added = append(f.added, w)
		if !f.polling {
			f.polling = true
			go f.poll()
		}
	}
}

func (f *fence) event() (cuda.Event, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.spare) == 0 {
		return f.ctx.NewEvent()
	}
	event := f.spare[len(f.spare)-1]
	f.spare = f.spare[:len(f.spare)-1]
	return event, nil
}

// tryFinish finishes the wait if its event has completed or failed, and reports whether it did.
func (f *fence) tryFinish(w wait) bool {
	done, err := f.ctx.Query(w.event)
	if done || err != nil {
		f.finish(w, err)
	}
	return done || err != nil
}

func (f *fence) finish(w wait, err error) {
	f.mu.Lock()
	f.spare = append(f.spare, w.event)
	f.mu.Unlock()
	w.done(err)
}

// poll runs while there are waits. It sleeps for a sixteenth of the time since one last finished, so the delay
// that it adds is small in proportion.
func (f *fence) poll() {
	var waits []wait
	for active := time.Now(); ; {
		f.mu.Lock()
		waits = append(waits, f.added...)
		clear(f.added)
		f.added, f.polling = f.added[:0], len(waits) > 0
		f.mu.Unlock()
		before := len(waits)
		if before == 0 {
			return
		}
		waits = slices.DeleteFunc(waits, f.tryFinish)
		if len(waits) < before {
			active = time.Now()
		} else {
			nap.For(min(time.Since(active)/16+time.Microsecond, 200*time.Microsecond))
		}
	}
}
