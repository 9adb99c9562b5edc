package cudatest

import "github.com/penstock-go/penstock/internal/driver/cuda"

// joinAll returns a point that is reached when every stream has done its work so far. The caller holds the lock.
func (f *Mock) joinAll() point {
	join := &stream{}
	for _, s := range f.streams {
		if s.done < s.queued {
			join.work.Push(operation{wait: point{stream: s, after: s.queued}})
			join.queued++
		}
	}
	if join.queued > 0 {
		go f.run(join)
	}
	return point{stream: join, after: join.queued}
}

func (d device) RecordAll(e cuda.Event) error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	p := d.f.events[e]
	if p == nil {
		return invalid("cuCtxRecordEvent", "no event %d", e)
	}
	*p = d.f.joinAll()
	return nil
}

func (d device) SyncAll() error {
	d.f.mu.Lock()
	defer d.f.mu.Unlock()
	for p := d.f.joinAll(); !p.reached(); {
		d.f.changed.Wait()
	}
	return nil
}
