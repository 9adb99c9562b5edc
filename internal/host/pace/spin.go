package pace

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
)

// BusyWait makes Wait spin instead of sleeping, while the process has cores to spare.
func (p *Pacer) BusyWait() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.busy = true
}

// spinners counts the pacers that are in spin.
var spinners atomic.Int32

// spin returns true when the tick is due or ctx has ended. It returns false at once if a quarter of the cores spin already.
func spin(ctx context.Context, due time.Time) bool {
	defer spinners.Add(-1)
	if int(spinners.Add(1)) > runtime.GOMAXPROCS(0)/4 {
		return false
	}
	runtime.LockOSThread() // or each preemption could move it to a cold core
	defer runtime.UnlockOSThread()
	for time.Until(due) > 0 && ctx.Err() == nil {
	}
	return true
}
