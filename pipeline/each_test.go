package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
)

// A sensor sends frames of one size, named after its feed. Without a period it is a file, and waits for slots.
type sensor struct {
	frames, size, slots int // 0 frames means no end
	period              time.Duration
	err                 error // to return after the last frame
}

func (s sensor) open() (pipeline.Source, error) { return s, nil }

func (s sensor) Produce(ctx context.Context, env *pipeline.Env) error {
	config := pipeline.OutputConfig{Format: pipeline.Format{Size: max(s.size, 1)}, Slots: max(s.slots, 3), Live: s.period > 0}
	if config.Live {
		config.Freshness.Limit = 250 * time.Millisecond
	}
	out, err := env.NewOutput(config)
	for i := 0; err == nil && ctx.Err() == nil && (s.frames == 0 || i < s.frames); i++ {
		time.Sleep(s.period)
		d, ok := out.TryClaim()
		if !ok && config.Live {
			env.Drop(pipeline.SourceOverrun, 1)
			continue
		} else if !ok {
			if d, err = out.Claim(ctx); err != nil {
				break
			}
		}
		d.SetID(pipeline.ID{Stream: env.Node().Feed(), Sequence: uint64(i)})
		err = d.Send(config.Format.Size)
	}
	return errors.Join(err, s.err)
}

func setOf(sensors map[string]sensor) *pipeline.Sources {
	set := pipeline.NewSources()
	for name, s := range sensors {
		set.Add(name, s.open)
	}
	return set
}

// A census is a sink that counts its openings, and each stream's frames. It takes only one format at a time.
type census struct {
	takes    time.Duration
	mu       sync.Mutex
	openings []int // the size of each format
	frames   map[string]int
}

func (c *census) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	size := env.Inputs()[0].Format.Size
	if c.openings = append(c.openings, size); c.frames == nil {
		c.frames = map[string]int{}
	}
	return func(_ context.Context, f pipeline.Frame) error {
		if f.Data().Len() != size {
			return fmt.Errorf("opened for %d bytes, but given %d", size, f.Data().Len())
		}
		c.mu.Lock()
		c.frames[f.ID().Stream]++
		c.mu.Unlock()
		time.Sleep(c.takes)
		return nil
	}, nil
}

func (c *census) counts() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.frames)
}

// inBackground runs a pipeline. The function returned drains it, and returns Run's error.
func inBackground(t *testing.T, p *pipeline.Pipeline) (drain func() error) {
	done := make(chan error)
	go func() { done <- p.Run(t.Context()) }()
	return func() error { p.Drain(); return <-done }
}

func TestFeedsComeAndGoWithoutReopeningTheNextStage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, set, sink := pipeline.New("site"), pipeline.NewSources(), &census{}
		each := p.Each(set, nil)
		each.To(sink)
		drain := inBackground(t, p)
		time.Sleep(time.Minute) // an empty set idles
		set.Add("door", sensor{period: 100 * time.Millisecond}.open)
		set.Add("file", sensor{frames: 50}.open)
		time.Sleep(1050 * time.Millisecond)
		if feeds := each.Feeds(); len(feeds) != 1 || feeds[0].Name != "door" || feeds[0].Pipeline.Outer() != each {
			t.Errorf("the feeds are %+v", feeds)
		}
		set.Remove("door") // it sends the frame that it is waiting for
		time.Sleep(time.Minute)
		set.Add("yard", sensor{frames: 7}.open)
		time.Sleep(time.Second)
		testenv.NoError(t, drain())
		if want := map[string]int{"door": 11, "file": 50, "yard": 7}; !maps.Equal(sink.frames, want) || len(sink.openings) != 1 {
			t.Errorf("got %v in %d openings, want %v in one", sink.frames, len(sink.openings), want)
		}
	})
}

func TestAFailingFeedIsRetriedAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, log := logged()
		set, sink := setOf(map[string]sensor{"good": {period: 100 * time.Millisecond}, "bad": {frames: 1, err: errors.New("unplugged")}}), &census{}
		tries := 0
		set.Add("late", func() (pipeline.Source, error) {
			if tries++; tries < 4 {
				return nil, errors.New("no such file")
			}
			return sensor{period: time.Second}, nil
		})
		set.Add("panics", sensor{}.open)
		each := p.Each(set, func(n *pipeline.Node) *pipeline.Node {
			if n.Feed() == "panics" {
				panic("a mistake")
			}
			return n
		})
		each.To(sink)
		drain := inBackground(t, p)
		time.Sleep(time.Minute + 50*time.Millisecond)
		var states []string
		for _, f := range each.Feeds() {
			states = append(states, fmt.Sprint(f.Name, " ", f.Err != nil, " ", min(f.Failures, 5)))
		}
		// The delays are 0.1, 0.2 … 3.2 s and then 4 s, each within a quarter.
		if n := sink.counts(); n["good"] != 600 || n["bad"] < 17 || n["bad"] > 26 || n["late"] != 59 {
			t.Errorf("got %v", n)
		}
		testenv.NoError(t, drain())
		if want := []string{"bad true 5", "good false 0", "late false 3", "panics true 5"}; !slices.Equal(states, want) {
			t.Errorf("the feeds are %q, want %q", states, want)
		}
		if strings.Count(log.String(), "unplugged") != 1 || strings.Count(log.String(), "no such file") != 1 {
			t.Errorf("each failure should be logged once:\n%s", log)
		}
	})
}

func TestAFeedOfAnotherFormatIsRefusedWhileOthersRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, log := logged()
		set, sink, anything := setOf(map[string]sensor{"small": {size: 2, period: time.Second}}), &census{}, map[int]bool{}
		each := p.Each(set, nil)
		each.To(sink)
		drain := inBackground(t, p)
		synctest.Wait()
		set.Add("large", sensor{size: 9, period: time.Second}.open)
		time.Sleep(10500 * time.Millisecond)
		if n := sink.counts(); n["small"] != 10 || n["large"] != 0 {
			t.Errorf("got %v", n)
		}
		set.Remove("small")
		time.Sleep(10 * time.Second)
		testenv.NoError(t, drain())
		if !slices.Equal(sink.openings, []int{2, 9}) || sink.frames["large"] == 0 || !strings.Contains(log.String(), "convert them all to one format") {
			t.Errorf("opened for %v, and got %v:\n%s", sink.openings, sink.frames, log)
		}

		p, set = pipeline.New("any"), setOf(map[string]sensor{"small": {size: 2, frames: 9}, "large": {size: 9, frames: 9}})
		set.Close()
		p.Each(set, nil).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			anything[f.Format().Size] = true
			time.Sleep(time.Second)
			return nil
		}))
		began := time.Now()
		if run(t, p); len(anything) != 2 || time.Since(began) != 18*time.Second {
			t.Errorf("a SinkFunc got the sizes %v in %v", anything, time.Since(began))
		}
	})
}

// The sink takes 100 frames a second. Max-min fairness gives the 10 a second that it asks for to the slow camera, and 30
// to each of the others, whatever their rates and rings.
func TestAnOverloadedStageIsFairToItsFeeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, sink := pipeline.New("site"), &census{takes: 10 * time.Millisecond}
		p.Each(setOf(map[string]sensor{
			"slow": {period: 100 * time.Millisecond}, "shallow": {period: 20 * time.Millisecond},
			"fast": {period: time.Millisecond, slots: 1000}, "file": {slots: 1000},
		}), nil).To(sink)
		drain := inBackground(t, p)
		time.Sleep(10 * time.Second)
		got := sink.counts()
		for name, want := range map[string]int{"slow": 100, "shallow": 300, "fast": 300, "file": 300} {
			if got[name] < want-3 || got[name] > want+3 {
				t.Errorf("%s had %d frames handled, want about %d", name, got[name], want)
			}
		}
		testenv.NoError(t, drain())
	})
}

// An absorber takes over any processor named "absorbable", and fails a feed at a frame numbered 5 if that is named "bad".
type absorber struct{ events []string }

type absorbable struct{ pipeline.Processor }

func (*absorber) Absorbs(last pipeline.Processor) bool { _, ok := last.(absorbable); return ok }

func (a *absorber) OpenProcessor(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	env.OnFeed(func(feed pipeline.Feed) (pipeline.Handler, func(), error) {
		frames := 0
		return func(_ context.Context, f pipeline.Frame) error {
				if frames++; feed.Name == "bad" && f.Sequence() == 5 {
					feed.Fail(errors.New("a short frame"))
				}
				return nil
			}, func() {
				a.events = append(a.events, fmt.Sprint(feed.Name, " ", feed.Absorbed != nil, " ", feed.Format.Size, " ", frames))
			}, nil
	})
	_, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}})
	return nil, err
}

// once is a set that runs each sensor one time, and keeps the errors.
type once struct {
	sensors map[string]sensor
	errs    sync.Map
}

func (o *once) Supply(ctx context.Context, feeds *pipeline.Feeds) error {
	var wg sync.WaitGroup
	for name, s := range o.sensors {
		wg.Go(func() { o.errs.Store(name, fmt.Sprint(feeds.Run(ctx, name, s))) })
	}
	wg.Wait()
	return nil
}

func TestAnAbsorberTakesOverEachFeedsLastStage(t *testing.T) {
	p, a := pipeline.New("site"), &absorber{}
	set := &once{sensors: map[string]sensor{"plain": {frames: 9, size: 3}, "workers": {frames: 9, size: 4}, "bad": {size: 5}, "aside": {frames: 9}}}
	p.Each(set, func(n *pipeline.Node) *pipeline.Node {
		last := n.Then(absorbable{mapper(func(pipeline.Frame) ([]byte, error) { return nil, nil })})
		switch n.Feed() {
		case "workers":
			last.Workers(2)
		case "aside":
			return last.To(ignore)
		}
		return last
	}).Then(a).To(ignore)
	run(t, p)
	slices.Sort(a.events)
	if want := []string{"bad true 5 6", "plain true 3 9", "workers false 8 9"}; !slices.Equal(a.events, want) {
		t.Errorf("got %q, want %q", a.events, want)
	}
	if err, _ := set.errs.Load("bad"); err != "absorbable: a short frame" {
		t.Errorf("the feed ended with %v", err)
	}
}

func TestAFailureAfterEachEndsEveryFeed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, log := logged()
		broken, told := errors.New("the model broke"), make(chan error, 2)
		p.Each(setOf(map[string]sensor{"a": {period: time.Second}, "b": {}}), func(n *pipeline.Node) *pipeline.Node {
			n.To(sinkThat(func(env *pipeline.Env) {
				env.OnEnd(func(_ context.Context, end pipeline.End) error { told <- end.Err; return nil })
			}))
			return n
		}).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			if time.Sleep(time.Second); f.Sequence() == 3 {
				return broken
			}
			return nil
		}))
		if err := p.Run(t.Context()); !errors.Is(err, broken) || !errors.Is(<-told, broken) || !errors.Is(<-told, broken) || log.Len() > 0 {
			t.Errorf("got %v, and the log:\n%s", err, log)
		}
	})
}

type sinkThat func(*pipeline.Env)

func (s sinkThat) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	s(env)
	return pipeline.Handler(ignore), nil
}

func TestAStageThatRetainsEverySlotOfEveryFeedFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pipeline.New("site")
		p.Each(setOf(map[string]sensor{"a": {}, "b": {}}), nil).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			f.Retain()
			return nil
		}))
		if err := p.Run(t.Context()); !errors.Is(err, pipeline.ErrSlotsHeld) {
			t.Errorf("got %v", err)
		}
	})
}

func TestMistakesAfterEach(t *testing.T) {
	for want, build := range map[string]func(each *pipeline.Node){
		"call Lossy in the function":   func(each *pipeline.Node) { each.To(ignore).Lossy(1) },
		"call Live, Slots, Pace":       func(each *pipeline.Node) { each.Pace(30).To(ignore) },
		"batch the set first":          func(each *pipeline.Node) { each.Pipeline().Join(slowCopy(0, 1), each, each).To(ignore) },
		"add it in the function given": func(each *pipeline.Node) { each.Then(parity).Port("even").To(ignore) },
		"cannot have workers":          func(each *pipeline.Node) { each.Then(&absorber{}).Workers(2).To(ignore) },
	} {
		p := pipeline.New("site")
		build(p.Each(setOf(map[string]sensor{"a": {}}), nil))
		wantErrorWith(t, p.Run(t.Context()), want)
	}
}

// Feeds are added, replaced, removed and broken at random, while the stages after them stall and hold frames.
func TestRandomFeeds(t *testing.T) {
	for seed := range uint64(*graphs / 5) {
		synctest.Test(t, func(t *testing.T) { randomFeeds(t, seed) })
	}
}

func randomFeeds(t *testing.T, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 0))
	ms := func(n int) time.Duration { return time.Duration(r.IntN(n)) * time.Millisecond }
	p, _ := logged()
	var mu sync.Mutex
	var sources []*pipeline.Node
	set, converts := pipeline.NewSources(), r.IntN(2) == 0
	mark, inline := ordinary, seed%3 == 0
	if inline {
		mark = (*pipeline.Node).Inline
	}
	each := p.Each(set, func(n *pipeline.Node) *pipeline.Node {
		mu.Lock()
		defer mu.Unlock()
		if sources = append(sources, n); converts {
			return mark(n.Then(mapper(func(pipeline.Frame) ([]byte, error) { return nil, nil })))
		}
		return n
	})
	handled, newest, takes, holds := uint64(0), map[string]pipeline.ID{}, ms(20)+time.Millisecond, ms(200)
	var holding sync.WaitGroup
	if r.IntN(2) == 0 {
		each = each.Then(slowCopy(ms(20), 1)).Workers(1 + r.IntN(3))
	}
	sink := each.To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		id, last := f.ID(), newest[f.ID().Stream]
		if id.Epoch < last.Epoch || id.Epoch == last.Epoch && id.Sequence <= last.Sequence {
			return fmt.Errorf("%v came after %v", id, last)
		}
		handled, newest[id.Stream] = handled+1, id
		held := f.Retain()
		holding.Go(func() { time.Sleep(holds); held.Release(nil) })
		if !inline {
			time.Sleep(takes)
		}
		return nil
	}))
	mark(sink)
	drain := inBackground(t, p)
	for range 30 {
		name, s := fmt.Sprint("cam", r.IntN(5)), sensor{frames: r.IntN(20), size: 1 + r.IntN(5)/4, slots: r.IntN(9), period: ms(3) * 15}
		if s.frames > 0 && r.IntN(3) == 0 {
			s.err = errors.New("unplugged")
		}
		if time.Sleep(ms(200)); r.IntN(4) == 0 {
			set.Remove(name)
		} else {
			set.Add(name, s.open)
		}
	}
	if err := drain(); err != nil {
		t.Fatalf("seed %d: %v", seed, err)
	}
	holding.Wait()
	var delivered uint64
	for _, n := range sources {
		delivered += n.Stats().Frames
	}
	if delivered != handled || sink.Stats().Retained != 0 || len(p.Nodes()[0].Feeds()) != 0 {
		t.Fatalf("seed %d: the sources count %d frames as delivered, and the sink had %d: %+v", seed, delivered, handled, sink.Stats())
	}
}

// A recorder may fail only as it finishes its file. That failure is not followed by another try, but must not go unseen.
func TestAFeedThatFailsAsItDrainsIsLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, log := logged()
		set := setOf(map[string]sensor{"removed": {period: time.Second}, "drained": {period: time.Second}})
		p.Each(set, func(n *pipeline.Node) *pipeline.Node {
			return n.To(sinkThat(func(env *pipeline.Env) {
				env.OnEnd(func(context.Context, pipeline.End) error { return errors.New("no room to finish " + n.Feed()) })
			}))
		})
		drain := inBackground(t, p)
		time.Sleep(time.Minute)
		set.Remove("removed")
		time.Sleep(time.Minute)
		testenv.NoError(t, drain())
		if strings.Count(log.String(), "no room to finish") != 2 || strings.Contains(log.String(), "tried again") {
			t.Errorf("the log is:\n%s", log)
		}
	})
}

func TestDroppedIncludesFeedsThatHaveEnded(t *testing.T) {
	p, set := pipeline.New("site"), setOf(map[string]sensor{"a": {frames: 3}, "b": {frames: 4}})
	set.Close()
	p.Each(set, func(n *pipeline.Node) *pipeline.Node {
		return n.Then(pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			_, err := env.Passthrough(env.Inputs()[0])
			return func(_ context.Context, f pipeline.Frame) error { env.DropFrame(f, "blurred"); return nil }, err
		}))
	}).To(ignore)
	if run(t, p); !maps.Equal(p.Dropped(), map[string]uint64{"blurred": 7}) {
		t.Errorf("dropped %v", p.Dropped())
	}
}
