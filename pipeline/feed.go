package pipeline

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/penstock-go/penstock/internal/base/fifo"
)

// This file joins a feed's own pipeline to the stages after Each.

// A Feed is one of the inputs of a stage after [Pipeline.Each], for as long as it keeps one format.
type Feed struct {
	Input
	Name string
	// Absorbed is the feed's last processor, if the stage has taken over its work: see [Absorber]. The Input is then
	// what that processor would have been given.
	Absorbed Processor

	edge *edge
}

// Fail fails the feed alone, and its remaining frames are dropped as "abandoned". It does not wait, and may be called
// from any goroutine.
func (f Feed) Fail(err error) { f.edge.failFeed(err) }

// OnFeed lets a stage after [Pipeline.Each] take feeds of any format and memory. Without it, a feed is refused, and fails
// alone, unless it has the same memory and the same format as the others, apart from the rate. A [SinkFunc] takes any feed.
//
// Call OnFeed while the stage opens. The stage is then never reopened. open is called, between frames, for each feed and
// for each change of its format. It may create the stage's outputs. It returns the handler for that feed's frames, in
// place of the stage's own, or an error that refuses the feed. leave may be nil. It is called after the last of those
// frames, or before the stage closes. OnFeed does nothing unless [Input.Set] is true.
func (e *Env) OnFeed(open func(Feed) (handle Handler, leave func(), err error)) { e.onFeed = open }

// An Absorber is a processor that can do the work of the stage before it for many feeds at once, as stages.Batch
// converts all of a batch's pictures in one kernel launch. It must call [Env.OnFeed].
//
// If it is the only stage after [Pipeline.Each], Absorbs is asked about each feed's last processor, unless that has other
// outputs or settings such as [Node.Workers]. If it agrees, that processor is not run, and becomes [Feed.Absorbed]. It
// may be called on several goroutines at once.
type Absorber interface {
	Processor
	Absorbs(last Processor) bool
}

// A lane is the part of an edge from a feed to a stage after Each. The stage takes one item from each lane in turn.
type lane struct {
	absorbed *stage // nil unless the stage does its work
	failed   atomic.Bool
	ended    chan struct{} // closed when the stage has taken all that the feed sent

	// Under the lock of the stage's inbox.
	queue   fifo.Queue[item]
	waiting bool // it has a place in the inbox's turns, or is its current lane

	// These belong to the stage's goroutine.
	binding *binding // nil until the feed has a format
	handler Handler  // from Env.OnFeed
	leave   func()
	// keepsTurn says that its last frame was skipped. A fast feed could otherwise spend every turn on a stale frame.
	keepsTurn bool
}

// buildFeed adds the feed's stages, and an edge from the last to each stage after Each.
func (p *Pipeline) buildFeed(source *Node, build func(*Node) *Node) error {
	last := source
	if build != nil {
		last = build(source)
	}
	switch {
	case last == nil || last.IsSink():
		return nil
	case last.stage.pipeline != p || last.stage.feeds != nil:
		return errors.New("the function given to Each must return its source, a stage after that, or nil")
	}
	merged := p.outer.node.port.edges
	var absorbed *stage
	if p.exit = last.port; len(merged) == 1 && last.stage.absorbedBy(merged[0].to) {
		absorbed = last.stage
		in := absorbed.edges[0]
		p.exit = in.from
		p.exit.edges = slices.DeleteFunc(p.exit.edges, func(e *edge) bool { return e == in })
		p.stages = slices.DeleteFunc(p.stages, func(s *stage) bool { return s == absorbed })
	}
	for _, m := range merged {
		e := newEdge(p.exit, m.to)
		e.input, e.retained, e.lane = m.input, m.retained, &lane{absorbed: absorbed, ended: make(chan struct{})}
		p.exit.edges = append(p.exit.edges, e)
	}
	return nil
}

func (s *stage) absorbedBy(next *stage) bool {
	absorber, ok := next.processor.(Absorber)
	port := s.node.port
	plain := s.workers == 1 && s.lossyQueue == 0 && s.maxAge == 0 && !s.mayFail && port.slots == 0 && port.pacer == nil && s.condition == nil
	alone := len(s.edges) == 1 && s.edges[0].from.stage.feeds == nil && len(s.ports) == 1 && !port.connected()
	return ok && s.processor != nil && plain && alone && absorber.Absorbs(s.processor)
}

// awaitLanes is called after the feed's Run. The wait keeps the feed's frames ahead of its successor's, and of the set's end.
func (p *Pipeline) awaitLanes() {
	if p.exit == nil || p.started.IsZero() {
		return
	}
	for _, e := range p.exit.edges {
		if e.lane != nil {
			<-e.lane.ended
		}
	}
}

func (e *edge) failFeed(err error) {
	name := e.to.name
	if e.lane.absorbed != nil {
		name = e.lane.absorbed.name
	}
	e.lane.failed.Store(true)
	e.from.stage.fail(&StageError{name, err})
}

// obeyFeed takes a control message from a lane.
func (s *stage) obeyFeed(c *control, e *edge) {
	switch c.kind {
	case controlOpen:
		s.closeLane(e)
		err := s.openLane(e, c.binding)
		if c.signal != nil {
			c.signal.answer(err)
		}
	case controlEnd:
		s.closeLane(e)
		close(e.lane.ended)
	default:
		s.obey(c, e.input)
	}
}

// openLane returns the error for the feed's last stage.
func (s *stage) openLane(e *edge, b *binding) error {
	e.lane.binding = b
	e.bind(b)
	in := e.describe(b)
	fits := len(s.envs) > 0 && (s.envs[0].takesAnyFeed() || sameFrames(s.inputs[e.input].Input, in))
	if !fits && len(s.lanes) == 0 && s.dead == nil {
		fits = s.reopen(e.input, setBinding(s.edges[e.input].from, in)) == nil
	}
	var err error
	switch {
	case s.dead != nil && s.mayFail:
		return nil
	case s.dead != nil:
		return s.dead
	case e.lane.failed.Load():
		return nil
	case !fits:
		others := s.inputs[e.input]
		err = fmt.Errorf("%s sends %s in %s memory, but the other feeds send %s in %s memory: convert them all to one format in the function given to Each",
			in.From, in.Format, in.Memory, others.Format, others.Memory)
	case s.envs[0].onFeed != nil:
		err = guard(func() error { return e.askForHandler(in) })
	case e.lane.absorbed != nil:
		err = fmt.Errorf("%s absorbs it, but has not called Env.OnFeed", s.name)
	}
	if err != nil {
		e.failFeed(err)
		return err
	}
	if s.lanes[e] = true; s.keepAll.Load() {
		e.from.stage.keepFromHere()
	}
	return nil
}

func (e *edge) askForHandler(in Input) (err error) {
	feed := Feed{Input: in, Name: e.from.stage.pipeline.feed, edge: e}
	if e.lane.absorbed != nil {
		feed.Absorbed = e.lane.absorbed.processor
	}
	handler, leave, err := e.to.envs[0].onFeed(feed)
	if err != nil {
		return err
	}
	if e.lane.handler, e.lane.leave = handler, leave; handler == nil {
		return errors.New("it took the feed, but returned no handler")
	}
	return nil
}

func (e *Env) takesAnyFeed() bool {
	_, anyFormat := e.stage.sink.(SinkFunc)
	return anyFormat || e.onFeed != nil
}

func sameFrames(set, feed Input) bool {
	feed.Format.Rate = set.Format.Rate
	return set.Memory == feed.Memory && set.Device == feed.Device && set.Format.Equal(feed.Format)
}

// setBinding describes all of a set's frames by those of one feed. It has no ring.
func setBinding(each *port, feed Input) *binding {
	b := &binding{Input: feed, close: func() {}}
	b.From, b.Set, b.Buffer, b.Format.Rate, b.binding = each.label(), true, nil, Rate{}, nil
	b.users.Store(1)
	return b
}

func (s *stage) closeLane(e *edge) {
	s.leaveFeed(e.lane)
	delete(s.lanes, e)
	e.lane.binding.release()
	e.lane.binding = nil
}

func (s *stage) leaveFeed(l *lane) {
	leave := l.leave
	if l.leave = nil; leave != nil {
		s.report(s.ctx, guard(func() error { leave(); return nil }))
	}
}
