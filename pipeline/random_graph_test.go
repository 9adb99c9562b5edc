package pipeline_test

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
)

var graphs = flag.Int("graphs", 1000, "how many seeds TestRandomGraphs tries")

// TestRandomGraphs runs random graphs on a virtual clock, on which a deadlock shows at once. The stages check the order,
// format and contents of their frames, and keep counts of their own, against which the runtime's must add up.
func TestRandomGraphs(t *testing.T) {
	mock, reached := cudatest.Install(t), map[string]int{}
	memory := mock.Device(t).Pinned() // the mock counts its buffers, and a ring is freed only when every slot is back
	for seed := range uint64(*graphs) {
		ok := t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g := newRandomGraph(t, seed, memory)
				g.check(g.run(), reached)
				if n := mock.Buffers(); n != 0 {
					t.Errorf("%d rings were never freed", n)
				}
				if t.Failed() {
					t.Log(g.p.Mermaid())
				}
			})
		})
		if !ok {
			return
		}
	}
	for _, state := range []string{"branch_full", "branch_failed", "stale", "abandoned", "not_joined", "unconnected", "filtered", "failed alone", "overtaken", "whole", "retired", "inline", "failed inline"} {
		if reached[state] == 0 && reached["graphs"] >= 500 {
			t.Errorf("no graph reached %q", state)
		}
	}
	t.Log(reached)
}

var errPlanned = errors.New("a planned failure")

type randomGraph struct {
	t      *testing.T
	seed   uint64
	memory gpu.Memory
	p      *pipeline.Pipeline
	stages []*randomStage
	ports  []*randomPort

	stop      string // "", "drain" or "cancel"
	stopAfter time.Duration
	retired   atomic.Bool
	overtaken atomic.Bool // a worker finished before one that had an earlier frame
}

type randomPort struct {
	stage   *randomStage
	name    string
	readers []*randomStage
	tap     *randomStage // a sink that counts what leaves a stage with workers, which may drop frames after Send
	sent    atomic.Int64
}

// A randomStage's frames hold a key, which rises along each port, and the version of their format.
type randomStage struct {
	*randomGraph
	id     uint64
	role   string // "source", "copy", "filter" or "sink"
	node   *pipeline.Node
	inputs []*randomPort
	ports  []*randomPort

	frames, workers      int
	delay                time.Duration
	failAt, failOpenAt   int64 // the call or opening that fails, from 1
	retains, twoDrafts   bool
	lossy, mayFail, aged bool
	fresh, flushes       bool
	failsInGoroutine     bool
	inline               bool // it then takes no time, and claims at most one slot

	calls, opens, handled, filtered atomic.Int64
	failed, failedInline            atomic.Bool
	mu                              sync.Mutex
	last                            [2]uint64 // by input, the newest key
	joined                          uint64
	stranded                        []func()
}

func newRandomGraph(t *testing.T, seed uint64, memory gpu.Memory) *randomGraph {
	r := rand.New(rand.NewPCG(seed, 0))
	g := &randomGraph{t: t, seed: seed, memory: memory, p: pipeline.New("random", pipeline.WithLogger(slog.New(slog.DiscardHandler)))}
	g.stop, g.stopAfter = []string{"drain", "cancel", "", "", "", "", "", ""}[r.IntN(8)], time.Duration(r.IntN(100))*time.Millisecond
	anyPort := func() *randomPort { return g.ports[r.IntN(len(g.ports))] }
	for range 1 + r.IntN(2) {
		g.add(r, "source")
	}
	for range r.IntN(8) {
		switch r.IntN(5) {
		case 0:
			g.add(r, "copy", anyPort(), anyPort())
		case 1, 2:
			g.add(r, "filter", anyPort())
		default:
			g.add(r, "copy", anyPort())
		}
	}
	for _, port := range g.ports {
		if len(port.readers) == 0 && (port.name == "" || r.IntN(3) > 0) || r.IntN(6) == 0 {
			g.add(r, "sink", port)
		}
		if port.stage.workers > 1 && len(port.readers) > 0 && (port.stage.failAt > 0 || g.stop == "cancel") {
			port.tap = g.add(nil, "sink", port)
		}
	}
	return g
}

// add adds a stage with random settings, or with none if r is nil.
func (g *randomGraph) add(r *rand.Rand, role string, inputs ...*randomPort) *randomStage {
	s := &randomStage{randomGraph: g, id: uint64(len(g.stages)), role: role, inputs: inputs, workers: 1}
	g.stages = append(g.stages, s)
	var nodes []*pipeline.Node
	for _, in := range inputs {
		node := in.stage.node.Port(in.name)
		if (g.seed+s.id)%4 == 0 { // it stays dormant, so it must change nothing
			node = node.ThenIf(isPacked, unpack)
		}
		in.readers, nodes = append(in.readers, s), append(nodes, node)
	}
	switch role {
	case "source":
		s.node = g.p.From(s)
	case "sink":
		s.node = nodes[0].To(s)
	case "copy":
		if len(inputs) > 1 && r.IntN(2) == 0 {
			s.node = g.p.Join(optionalStage{s, time.Duration(r.IntN(3)) * time.Millisecond}, nodes...)
			break
		}
		fallthrough
	default:
		s.node = g.p.Join(s, nodes...)
	}
	s.node.Named(fmt.Sprint(role, s.id))
	if r != nil {
		s.configure(r)
	}
	return s
}

type optionalStage struct {
	*randomStage
	wait time.Duration
}

func (s optionalStage) OptionalInputs() time.Duration { return s.wait }

func (s *randomStage) configure(r *rand.Rand) {
	oneIn := func(n int) bool { return r.IntN(n) == 0 }
	s.frames, s.delay, s.retains, s.fresh = r.IntN(60), time.Duration(1+r.IntN(8))*time.Millisecond, oneIn(5), s.role == "source" && oneIn(5)
	s.flushes, s.failsInGoroutine = oneIn(5), oneIn(3)
	if s.twoDrafts = oneIn(4); s.role != "sink" {
		for _, name := range []string{"", "extra"}[:1+r.IntN(2)] {
			port := &randomPort{stage: s, name: name}
			s.ports, s.randomGraph.ports = append(s.ports, port), append(s.randomGraph.ports, port)
			if slots := 1 + r.IntN(8); s.role != "filter" {
				s.node.Port(name).Slots(max(slots, map[bool]int{true: 2}[s.twoDrafts]))
			}
		}
	}
	if len(s.inputs) == 1 && s.role != "sink" && oneIn(2) {
		s.workers = 2 + r.IntN(4)
		s.node.Workers(s.workers)
	}
	if s.inline = s.role != "source" && oneIn(2); s.inline {
		s.node.Inline()
		s.flushes, s.twoDrafts = false, false
	}
	if s.lossy = s.role != "source" && oneIn(5); s.lossy {
		s.node.Lossy(1 + r.IntN(3))
	}
	if s.aged = s.role != "source" && oneIn(15); s.aged {
		s.node.MaxAge(20 * time.Millisecond)
	}
	if s.mayFail = oneIn(5); s.mayFail {
		s.node.MayFail()
	}
	if odds := map[bool]int{true: 3, false: 25}[s.mayFail]; oneIn(odds) {
		s.failAt = 1 + r.Int64N(30)
	} else if oneIn(odds) {
		s.failOpenAt = 1 + r.Int64N(3)
	}
}

func (g *randomGraph) run() error {
	ctx, cancel := context.WithCancel(g.t.Context())
	defer cancel()
	if stop := map[string]func(){"drain": g.p.Drain, "cancel": cancel}[g.stop]; stop != nil {
		defer time.AfterFunc(g.stopAfter, stop).Stop()
	}
	defer time.AfterFunc(time.Hour, func() {
		g.t.Error("deadlock")
		cancel()
	}).Stop()
	return g.p.Run(ctx)
}

// random depends on the frame, and not on which worker has it.
func (s *randomStage) random(key uint64) *rand.Rand {
	return rand.New(rand.NewPCG(s.seed, s.id<<56|key))
}

func (s *randomStage) format(version byte, size int) pipeline.Format {
	return pipeline.Format{Size: size, Attrs: map[string]string{"version": string('a' + version)}}
}

func (s *randomStage) fail() error {
	s.failed.Store(true)
	if s.id%2 == 0 {
		panic(errPlanned)
	}
	return errPlanned
}

func (s *randomStage) Produce(ctx context.Context, env *pipeline.Env) (err error) {
	r, outs := s.random(0), make([]*pipeline.Output, len(s.ports))
	version, size := byte(0), 9
	open := func() error {
		if s.opens.Add(1) == s.failOpenAt {
			return s.fail()
		}
		config := pipeline.OutputConfig{Format: s.format(version, size), Memory: s.memory, AlwaysQueue: (s.seed+s.id)%7 == 0}
		if s.fresh {
			config.Freshness.Limit = 10 * time.Millisecond
		}
		for i, port := range s.ports {
			if outs[i], err = env.NewPort(port.name, config); err != nil {
				return err
			}
		}
		return nil
	}
	time.Sleep(time.Duration(r.IntN(3)) * s.delay) // so that a join may open without it
	err = open()
	for key := uint64(1); err == nil && key <= uint64(s.frames); key++ {
		time.Sleep(time.Duration(r.Int64N(int64(s.delay))) / 2)
		switch i := r.IntN(len(outs)); {
		case int64(key) == s.failAt:
			return s.fail()
		case r.IntN(25) == 0: // a new ring
			version, size = (version+1)%26, size+1
			err = open()
		case r.IntN(25) == 0:
			version = (version + 1) % 26
			for _, out := range outs {
				err = errors.Join(err, out.SetFormat(s.format(version, size)))
			}
		case r.IntN(25) == 0:
			err = outs[i].Flush(ctx)
		default:
			err = s.send(ctx, outs[i], s.ports[i], key, version)
		}
	}
	return err
}

func (s *randomStage) send(ctx context.Context, out *pipeline.Output, port *randomPort, key uint64, version byte) error {
	d, err := out.Claim(ctx)
	if err != nil {
		return err
	}
	if s.twoDrafts {
		spare, err := out.Claim(ctx)
		if err != nil {
			d.Discard()
			return err
		}
		spare.Discard()
	}
	binary.LittleEndian.PutUint64(d.Data().Bytes(), key)
	d.Data().Bytes()[8] = version
	port.sent.Add(1)
	defer s.takesNoTime(time.Now())
	return d.Send(9)
}

// takesNoTime fails the test if a send has waited for anything. The clock moves only while every goroutine is blocked.
func (s *randomStage) takesNoTime(start time.Time) {
	if took := time.Since(start); took > 0 {
		s.t.Errorf("%s was held up for %v by an inline stage", s.node.Name(), took)
	}
}

func (s *randomStage) OpenSink(ctx context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	return s.OpenProcessor(ctx, env)
}

func (s *randomStage) OpenProcessor(_ context.Context, env *pipeline.Env) (_ pipeline.Handler, err error) {
	if s.opens.Add(1) == s.failOpenAt {
		return nil, s.fail()
	}
	inputs, outs := env.Inputs(), make([]*pipeline.Output, len(s.ports))
	version := inputs[0].Format.Attrs["version"][0] - 'a'
	for i, port := range s.ports {
		if s.role == "filter" {
			outs[i], err = env.PassthroughPort(port.name, inputs[0])
		} else {
			outs[i], err = env.NewPort(port.name, pipeline.OutputConfig{Format: inputs[0].Format, Memory: s.memory})
		}
		if err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context, f pipeline.Frame) error {
		key := s.receive(env, f, inputs[f.Input()])
		if fails := s.calls.Add(1) == s.failAt; fails && s.failsInGoroutine {
			env.Go(func(context.Context) error { time.Sleep(s.delay); return s.fail() })
		} else if fails {
			s.failedInline.Store(s.inline && calledInline())
			return s.fail()
		}
		r := s.random(key)
		for n := range uint64(r.IntN(4)) {
			if s.role != "copy" || s.inline && n > 0 {
				break
			}
			i := r.IntN(len(outs))
			if err := s.send(ctx, outs[i], s.ports[i], 4*key+n, version); err != nil {
				return err
			}
			if s.flushes && r.IntN(3) == 0 {
				if err := outs[i].Flush(ctx); err != nil {
					return err
				}
			}
		}
		if s.role == "filter" && r.IntN(5) == 0 {
			s.filtered.Add(1)
			env.DropFrame(f, "filtered")
		} else if s.role == "filter" {
			i := r.IntN(len(outs))
			s.ports[i].sent.Add(1)
			defer s.takesNoTime(time.Now())
			if err := outs[i].Forward(f); err != nil {
				s.t.Error(err)
			}
		}
		s.handled.Add(1)
		return nil
	}, nil
}

// receive takes some time over a frame, checks it, and returns the key from which to number what the stage sends.
func (s *randomStage) receive(env *pipeline.Env, f pipeline.Frame, in pipeline.Input) uint64 {
	key, version := binary.LittleEndian.Uint64(f.Data().Bytes()), string('a'+f.Data().Bytes()[8])
	if in.Format.Attrs["version"] != version {
		s.t.Errorf("%s got a frame of version %s while it was open for %v", s.node.Name(), version, in.Format.Attrs)
	}
	if f.Data().Buffer() != in.Buffer {
		s.t.Errorf("%s got a frame from outside its input's buffer", s.node.Name())
	}
	if ring := in.SharedRing(); ring != nil && s.role == "sink" && s.random(key).IntN(8) == 0 {
		s.strand(in, f, key)
	}
	unchanged := func(f pipeline.Frame) {
		time.Sleep(time.Duration(s.random(key).Int64N(int64(s.delay) + 1)))
		if now := binary.LittleEndian.Uint64(f.Data().Bytes()); now != key {
			s.t.Errorf("%s held frame %d, which became %d", s.node.Name(), key, now)
		}
	}
	if !s.inline {
		unchanged(f)
	}
	if s.retains {
		kept := f.Retain()
		env.Go(func(context.Context) error {
			defer kept.Release(nil)
			unchanged(kept)
			return nil
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.last[f.Input()]; key <= last && s.workers == 1 {
		s.t.Errorf("%s got frame %d after %d", s.node.Name(), key, last)
	} else if key < last {
		s.overtaken.Store(true)
	}
	if s.last[f.Input()] = key; len(s.inputs) > 1 {
		s.joined++
		return s.joined
	}
	return key
}

func (s *randomStage) Lends() bool { return s.seed%3 == 0 }

// strand retires a frame's ring, as if another process had kept the frame, and checks at the end that nothing has written to it.
func (s *randomStage) strand(in pipeline.Input, f pipeline.Frame, key uint64) {
	ring, data, release := in.SharedRing(), f.Data().Bytes(), in.Retain()
	if key%2 == 0 {
		if err := errors.Join(ring.Reserve(), ring.Prepare()); err != nil {
			s.t.Error(err)
		}
	}
	ring.Retire()
	s.retired.Store(true)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stranded = append(s.stranded, func() {
		defer release()
		if now := binary.LittleEndian.Uint64(data); now != key {
			s.t.Errorf("%s retired the ring of frame %d, which became %d", s.node.Name(), key, now)
		}
	})
}

func sum(counts map[string]uint64) (total int64) {
	for _, n := range counts {
		total += int64(n)
	}
	return total
}

// emitted returns how many frames were given to each of the port's readers.
func (p *randomPort) emitted() int64 {
	if p.tap != nil {
		return p.tap.handled.Load() + sum(p.tap.node.Stats().Dropped)
	}
	return p.sent.Load() * int64(min(len(p.readers), 1))
}

// branches returns the stages under whose MayFail this one runs.
func (s *randomStage) branches() (heads []*randomStage) {
	for i, in := range s.inputs {
		if theirs := in.stage.branches(); i == 0 {
			heads = theirs
		} else {
			heads = slices.DeleteFunc(heads, func(h *randomStage) bool { return !slices.Contains(theirs, h) })
		}
	}
	if s.mayFail {
		heads = append(heads, s)
	}
	return heads
}

// fails reports whether the stage is in a branch that a planned failure has ended.
func (s *randomStage) fails() bool {
	return slices.ContainsFunc(s.stages, func(other *randomStage) bool {
		heads := other.branches()
		return other.failed.Load() && (len(heads) == 0 || slices.Contains(s.branches(), heads[len(heads)-1]))
	})
}

func (g *randomGraph) check(err error, reached map[string]int) {
	someLeft := func(role string) bool {
		return slices.ContainsFunc(g.stages, func(s *randomStage) bool { return s.role == role && !s.fails() })
	}
	wantFailure := !someLeft("source") || !someLeft("sink")
	if wantFailure != errors.Is(err, errPlanned) && g.stop == "" || err != nil && !errors.Is(err, errPlanned) && !errors.Is(err, context.Canceled) {
		g.t.Errorf("Run returned %v, and every source or every sink has failed: %v", err, wantFailure)
	}
	for _, s := range g.stages {
		s.check(err == nil && g.stop == "" && !s.fails())
		if err == nil && s.node.Stats().Err != nil {
			reached["failed alone"]++
		}
		var times pipeline.Times
		if s.node.ReadTimes(&times); times.Inline > 0 {
			reached["inline"]++
			if !s.inline || s.lossy || s.workers > 1 {
				g.t.Errorf("%s was called inline", s.node.Name())
			}
		}
		if s.failedInline.Load() {
			reached["failed inline"]++
		}
	}
	for cause := range g.p.Dropped() {
		reached[cause]++
	}
	reached["graphs"]++
	if g.retired.Load() {
		reached["retired"]++
	}
	if g.overtaken.Load() {
		reached["overtaken"]++
	}
	if err == nil && len(g.p.Dropped()) == 0 {
		reached["whole"]++
	}
}

// check accounts for each frame that came to the stage, and for each that it sent.
func (s *randomStage) check(undisturbed bool) {
	for _, check := range s.stranded {
		check()
	}
	stats, name := s.node.Stats(), s.node.Name()
	var came, emitted, unsent int64
	for _, in := range s.inputs {
		came += in.emitted()
	}
	for _, out := range s.ports {
		emitted, unsent = emitted+out.emitted(), unsent+out.sent.Load()-out.emitted()
	}
	if came+unsent+s.filtered.Load() != s.handled.Load()+sum(stats.Dropped) {
		s.t.Errorf("%s: %d came, %d were handled, %d of those filtered, and %d of its own went nowhere, but it dropped %v",
			name, came, s.handled.Load(), s.filtered.Load(), unsent, stats.Dropped)
	}
	if s.role == "source" && int64(stats.Frames)+sum(stats.DroppedLater) != emitted {
		s.t.Errorf("%s sent %d frames, but counts %d and %v", name, emitted, stats.Frames, stats.DroppedLater)
	}
	if stats.Retained != 0 || stats.LeakedDrafts != 0 || stats.Waiting != 0 {
		s.t.Errorf("%s: %+v", name, stats)
	}
	fresh := slices.ContainsFunc(s.stages, func(other *randomStage) bool { return other.fresh && slices.Contains(s.node.Upstream(), other.node) })
	allowed := map[string]bool{"filtered": true, "unconnected": true, "branch_full": s.lossy, "stale": s.aged || fresh, "not_joined": len(s.inputs) > 1}
	for cause := range stats.Dropped {
		if undisturbed && !allowed[cause] {
			s.t.Errorf("%s had no reason to drop %v", name, stats.Dropped)
		}
	}
	if undisturbed && stats.Err != nil {
		s.t.Errorf("%s is in no branch that failed, but has the error %v", name, stats.Err)
	}
}
