package pipeline

import (
	"cmp"
	"context"
	"errors"
	"sync"
)

const (
	maxWorkers = 256
	// Each worker after the first adds this many slots to each of the stage's rings.
	slotsForWorker = 2
	// A slow call holds up the others once they are this many calls for each worker ahead of it.
	callsForWorker = 4
)

// Workers runs a processor on several goroutines, from 1 to 256. Its frames still leave in the order of its input.
//
// The processor is opened once for each worker. Each has its own [Env], handler and CUDA stream, so whatever the
// opening allocates needs no lock. Each handler sees only some of the frames. The workers share the outputs, which they
// must all create alike while they open. Each worker after the first adds two slots to each ring.
//
// The input's ring needs a slot for each worker to keep them all busy. If a call fails, the frames from earlier calls
// are sent, and those from later calls are dropped.
func (n *Node) Workers(workers int) *Node {
	if s := n.stage; s.processor == nil || len(s.edges) > 1 {
		s.pipeline.invalidate("%s cannot have workers: only a processor with one input can", s.name)
	} else if workers < 1 || workers > maxWorkers {
		s.pipeline.invalidate("%s cannot have %d workers: the range is 1 to %d", s.name, workers, maxWorkers)
	} else {
		s.workers = workers
	}
	return n
}

// Workers returns how many handlers share the stage's frames. A stage that must see every frame refuses more than 1.
func (e *Env) Workers() int { return e.stage.workers }

var errWorkerFormat = errors.New("a stage with workers cannot change its outputs after it has opened: remove Node.Workers")

// A workerPool runs the calls of one opening of a stage, and puts what they send back in order.
//
// The oldest unfinished call sends straight to the next stages, and claims as a lone handler would. Later calls keep
// their frames until their turn, and share the spare slots that were added to each ring. So they cannot take the slots
// that the oldest call needs, which would be a deadlock.
type workerPool struct {
	stage   *stage
	envs    []*Env
	idle    chan *Env
	room    chan struct{}  // a token for each call from oldest to next
	running sync.WaitGroup // the workers
	calling sync.WaitGroup

	mu           sync.Mutex
	calls        []workerCall // a circular buffer
	oldest, next uint64
	spareUsed    [maxPorts + 1]int // by port
	changed      chan struct{}     // closed when a call's turn comes; nil if nobody waits
	err          error             // of the first call to fail
	failed       bool              // a call before the oldest has failed
}

type workerCall struct {
	done, failed bool
	queued       []queuedSend
	claimed      []*port // once for each spare slot
}

// A queuedSend is a frame that waits for its turn, or a flush.
type queuedSend struct {
	port       *port
	frame      Frame
	unnumbered bool // it takes the port's next sequence number
	flush      *control
}

// A worker is the part of an Env that the pool uses.
type worker struct {
	pool   *workerPool // nil if the stage has one worker
	frames chan Frame
	call   *workerCall // under the pool's lock; nil between calls
}

func newWorkerPool(s *stage) *workerPool {
	calls := callsForWorker * s.workers
	return &workerPool{stage: s, idle: make(chan *Env, s.workers), room: make(chan struct{}, calls), calls: make([]workerCall, calls)}
}

func (s *stage) spareSlots() int { return slotsForWorker * (s.workers - 1) }

// start is called once every worker is open.
func (p *workerPool) start(envs []*Env) {
	p.envs = envs
	for _, e := range envs {
		e.worker.frames = make(chan Frame, 1)
		p.idle <- e
		p.running.Go(func() {
			for f := range e.worker.frames {
				err := e.call(f)
				if err != nil {
					p.stage.inbox.put(Frame{}, &control{kind: controlFail, err: err})
				}
				p.finish(e, err)
			}
		})
	}
}

// awaitCalls waits for the calls that are running. The pool may be nil.
func (p *workerPool) awaitCalls() {
	if p != nil {
		p.calling.Wait()
	}
}

// stop ends the workers after their calls, and returns the first call's error. The pool may be nil.
func (p *workerPool) stop() error {
	if p == nil {
		return nil
	}
	for _, e := range p.envs {
		close(e.worker.frames)
	}
	p.running.Wait()
	return p.err
}

// reserve waits until a call can begin. Only the stage's goroutine begins calls, so that stays true until dispatch.
// It returns the error of any call that has failed.
func (p *workerPool) reserve() error {
	p.room <- struct{}{}
	<-p.room
	p.idle <- <-p.idle
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// dispatch gives a frame to a free worker, after reserve.
func (p *workerPool) dispatch(f Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calling.Add(1)
	p.stage.calls.Add(1)
	p.room <- struct{}{}
	e := <-p.idle
	e.worker.call = p.at(p.next)
	e.worker.call.done = false
	p.next++
	e.worker.frames <- f
}

func (p *workerPool) at(number uint64) *workerCall { return &p.calls[number%uint64(len(p.calls))] }

// finish ends a worker's call. If that was the oldest, the following calls get their turn.
func (p *workerPool) finish(e *Env, err error) {
	defer p.calling.Done()
	defer p.stage.calls.Add(-1)
	p.mu.Lock()
	defer p.mu.Unlock()
	e.worker.call.done, e.worker.call.failed, e.worker.call = true, err != nil, nil
	p.err = cmp.Or(p.err, err)
	p.idle <- e
	for p.oldest < p.next && p.at(p.oldest).done {
		p.failed = p.failed || p.at(p.oldest).failed
		<-p.room
		if p.oldest++; p.oldest < p.next {
			p.beginTurn(p.at(p.oldest))
		}
	}
}

func (p *workerPool) beginTurn(c *workerCall) {
	for _, q := range c.queued {
		p.pass(q)
	}
	for _, port := range c.claimed {
		p.spareUsed[port.index]--
	}
	clear(c.queued)
	c.queued, c.claimed = c.queued[:0], c.claimed[:0]
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// laterCall returns the call whose turn a worker's frames must wait for, or nil if they need not wait. What is sent
// between calls follows the newest call. It needs the lock.
func (p *workerPool) laterCall(e *Env) *workerCall {
	c := e.worker.call
	if c == nil && p.oldest < p.next {
		c = p.at(p.next - 1)
	}
	if c == p.at(p.oldest) {
		return nil
	}
	return c
}

// send passes a frame on now, or in its call's turn.
func (p *workerPool) send(e *Env, q queuedSend) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.laterCall(e); c == nil {
		p.pass(q)
	} else {
		c.queued = append(c.queued, q)
	}
}

// flush passes a flush on after the calls so far, without stopping the calls that follow. It takes a turn of its own.
func (p *workerPool) flush(c *control) {
	p.room <- struct{}{}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.oldest == p.next {
		<-p.room
		p.pass(queuedSend{flush: c})
		return
	}
	turn := p.at(p.next)
	turn.done, turn.failed, turn.queued = true, false, append(turn.queued, queuedSend{flush: c})
	p.next++
}

func (p *workerPool) pass(q queuedSend) {
	switch {
	case q.flush != nil && q.port != nil:
		q.flush.signal.send(q.port, q.flush)
	case q.flush != nil:
		p.stage.passFlush(q.flush)
	case p.failed:
		p.stage.dropFrame(q.frame.header, causeAbandoned, 1)
		q.frame.Release(nil)
	default:
		if q.unnumbered {
			q.port.number(q.frame.header)
		}
		q.port.emit(q.frame)
	}
}

// admit lets a call claim a slot, if it is the oldest or there is a spare one. It then returns nil. Otherwise it
// returns a channel that is closed when that may have changed.
func (p *workerPool) admit(e *Env, port *port) (retry <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := p.laterCall(e); {
	case c == nil:
		return nil
	case p.spareUsed[port.index] < p.stage.spareSlots():
		p.spareUsed[port.index]++
		c.claimed = append(c.claimed, port)
		return nil
	case p.changed == nil:
		p.changed = make(chan struct{})
	}
	return p.changed
}

func (p *workerPool) awaitAdmission(ctx context.Context, e *Env, port *port) error {
	for retry := p.admit(e, port); retry != nil; retry = p.admit(e, port) {
		select {
		case <-retry:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
