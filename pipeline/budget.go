package pipeline

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/host/hostmem"
)

// ErrOverBudget is wrapped by the error of a stage that needs more memory than the budget has left: see [WithMemoryBudget].
var ErrOverBudget = errors.New("over the memory budget")

// WithMemoryBudget limits the bytes that the rings and buffers of a pipeline and all its feeds take. Each GPU has that
// limit, and so does the host, where pinned memory counts too. A stage that would exceed it fails with [ErrOverBudget]
// before it allocates. In a feed, only that feed fails, and [Feeds.Keep] starts it when there is room. If a stage outside
// the feeds needs room that they hold, the newest feeds fail instead.
//
// With 0, the default, the limit is half of each memory, or of a container's limit. That default only stops a feed from
// joining other feeds, so it never refuses a single stream.
func WithMemoryBudget(bytes int) Option {
	return func(p *Pipeline) {
		if p.budget.limit = bytes; bytes < 0 {
			p.invalidate("a memory budget of %d bytes: give a positive size, or 0 for the default", bytes)
		}
	}
}

// A budget is shared by a pipeline and its feeds.
type budget struct {
	limit int // 0 for the default

	mu       sync.Mutex
	accounts map[*gpu.Device]*account // the host's is under nil
}

// An account is the budget's record of one memory.
type account struct {
	name         string
	limit, used  int
	reservations []*reservation // oldest first
}

type reservation struct {
	stage   *stage
	bytes   int
	evicted bool // its feed has been told to end
}

// gpuPage is the unit in which GPU memory is allocated.
const gpuPage = 2 << 20

// account needs the lock.
func (b *budget) account(m gpu.Memory) *account {
	if !m.OnDevice() {
		m = gpu.Host
	}
	a := b.accounts[m.Device()]
	if a != nil {
		return a
	}
	a = &account{name: m.String(), limit: b.limit}
	if a.limit == 0 && m.OnDevice() {
		a.limit = m.Device().Info().Bytes / 2
	} else if a.limit == 0 {
		a.limit = hostmem.Total() / 2
	}
	b.accounts[m.Device()] = a
	return a
}

// Reserve counts n bytes against the memory budget until release is called, from any goroutine. Call it before
// allocating memory in another way than [Env.Alloc]. Its error wraps [ErrOverBudget].
func (e *Env) Reserve(m gpu.Memory, n int) (release func(), err error) { return e.stage.reserve(m, n) }

// Alloc allocates a buffer that counts against the memory budget until it is freed. In a feed it uses
// [gpu.Memory.AllocTransient], so that the feed's end does not hold up the others.
func (e *Env) Alloc(m gpu.Memory, n int) (*gpu.Buffer, error) { return e.stage.alloc(m, n) }

// SpareMemory returns how many bytes a ring may take that could do with less, such as a recorder's. That is half of what
// the budget has left. Feeds share the first half of the budget instead, so that the rest remains for later feeds.
func (e *Env) SpareMemory(m gpu.Memory) int { return e.stage.spareMemory(m) }

func (s *stage) spareMemory(m gpu.Memory) int {
	b := s.pipeline.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	a := b.account(m)
	if s.inFeed() {
		return max(a.limit/2-a.used, 0) / 16
	}
	return max(a.limit-a.used, 0) / 2
}

func (s *stage) inFeed() bool { return s.pipeline.outer != nil }

func (s *stage) alloc(m gpu.Memory, n int) (*gpu.Buffer, error) {
	release, err := s.reserve(m, n)
	if err != nil {
		return nil, err
	}
	return s.allocReserved(m, n, release, false)
}

// allocReserved takes over the reservation, also if it fails.
func (s *stage) allocReserved(m gpu.Memory, n int, release func(), lendable bool) (buffer *gpu.Buffer, err error) {
	alloc := m.Alloc
	if s.inFeed() {
		alloc = m.AllocTransient
	}
	if lendable {
		buffer = s.allocLendable(m, n)
	}
	if buffer == nil {
		buffer, err = alloc(n)
	}
	if err != nil {
		release()
		return nil, err
	}
	buffer.OnFree(release)
	return buffer, nil
}

func (s *stage) reserve(m gpu.Memory, n int) (release func(), err error) {
	if n < 0 || n > 1<<50 {
		return nil, fmt.Errorf("reserve %d bytes of %s memory: the size must be from 0 to 1 PiB", n, m)
	}
	if m.OnDevice() {
		n = size.RoundUp(n, gpuPage)
	}
	b, r := s.pipeline.budget, &reservation{stage: s, bytes: n}
	b.mu.Lock()
	a := b.account(m)
	var evicted []*Pipeline
	fits := a.used+n <= a.limit
	switch p := s.pipeline; {
	case fits:
	case b.limit == 0 && p.isFeed():
		fits = !slices.ContainsFunc(a.reservations, func(r *reservation) bool { return r.stage.pipeline.isFeed() && r.stage.pipeline != p })
	case b.limit == 0:
		fits = !s.inFeed() || a.outsideFeeds()+n <= a.limit
	case !p.isFeed():
		evicted, fits = a.makeRoom(n, p)
	}
	before := *a
	if fits {
		a.used, a.reservations = a.used+n, append(a.reservations, r)
	}
	b.mu.Unlock()
	if !fits {
		return nil, before.refusal("it", n)
	}
	for _, feed := range evicted {
		shared := cmp.Or(s.pipeline.outer, s)
		feed.stages[0].node.Fail(before.refusal(shared.name+", which all the feeds share,", n))
	}
	return sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		a.used -= n
		a.reservations = slices.DeleteFunc(a.reservations, func(other *reservation) bool { return other == r })
	}), nil
}

// outsideFeeds returns the bytes that no feed's end would free.
func (a *account) outsideFeeds() (n int) {
	for _, r := range a.reservations {
		if !r.stage.pipeline.isFeed() {
			n += r.bytes
		}
	}
	return n
}

// makeRoom chooses the newest feeds whose end leaves room for n bytes. The stages after Each open only once a feed has its
// ring, and by then the feeds may have taken everything. Such a stage cannot wait for the room, because those feeds are
// waiting for it to open.
//
// A pipeline that such a stage runs for one feed, as for its results, gets room only from newer feeds than that one.
// Otherwise the results' rings could push out the very feeds that they are for.
func (a *account) makeRoom(n int, asking *Pipeline) (evicted []*Pipeline, possible bool) {
	var feeds []*Pipeline // oldest first
	held := map[*Pipeline]int{}
	for _, r := range a.reservations {
		if feed := r.stage.pipeline; feed.isFeed() && !r.evicted {
			if _, known := held[feed]; !known {
				feeds = append(feeds, feed)
			}
			held[feed] += r.bytes
		}
	}
	kept := a.outsideFeeds() + n
	possible = asking.outer == nil && kept <= a.limit
	for _, feed := range feeds {
		if kept+held[feed] > a.limit {
			evicted = append(evicted, feed)
			continue
		}
		kept += held[feed]
		possible = possible || feed.feed == asking.feed && len(evicted) == 0
	}
	if !possible {
		return nil, false
	}
	for _, r := range a.reservations {
		r.evicted = r.evicted || slices.Contains(evicted, r.stage.pipeline)
	}
	return evicted, true
}

func (a *account) refusal(who string, n int) error {
	return fmt.Errorf("%w: %s needs %s of %s memory, and %s of the budget of %s is in use: "+
		"use fewer streams or slots, or raise the budget (--memory-budget, or pipeline.WithMemoryBudget)",
		ErrOverBudget, who, size.String(n), a.name, size.String(a.used), size.String(a.limit))
}
