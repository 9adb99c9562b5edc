package stream

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/pipeline"
)

// A railRig is a site with two mock NICs, on networks that do not reach each other. Its streams have no local link.
type railRig struct {
	*testing.T
	*verbstest.Fabric
	nc  *nats.Conn
	log lockedLog
	// options are those of the producers that start from now on.
	options link.Options
	grace   time.Duration
	mayFail bool // a stream's error does not fail the test

	trials, joins atomic.Int64 // by rdma; the joins are those of trials
	firstJoins    atomic.Int64 // the other joins by rdma
	stop          chan struct{}
	running       sync.WaitGroup
	streams       []*railStream
}

type railStream struct {
	*Consumer
	producer    *Producer
	sent, taken atomic.Uint64
	newRing     atomic.Bool // asks the source for one, and is cleared once it has it
}

type lockedLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *lockedLog) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *lockedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func newRailRig(t *testing.T) *railRig {
	a, b := verbstest.NewNIC("a", "192.0.2.1"), verbstest.NewNIC("b", "198.51.100.1")
	b.Ports[0].Network = 1
	r := &railRig{T: t, Fabric: verbstest.Install(t, a, b), nc: connect(t), grace: time.Hour, stop: make(chan struct{})}
	counted := rdmalink.Kind
	counted.Dial = func(ctx context.Context, offer json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
		joins := &r.firstJoins
		if o.Rejoin.Trial {
			joins = &r.joins
			r.trials.Add(1)
		}
		return rdmalink.Kind.Dial(ctx, offer, func(ctx context.Context, request, reply any) error {
			joins.Add(1)
			return join(ctx, request, reply)
		}, ring, o)
	}
	all, setup := linkPreference, link.SetupTimeout
	linkPreference, trialSpeedup, link.SetupTimeout = []link.Kind{counted, tcplink.Kind}, 50, time.Hour
	t.Cleanup(func() {
		r.running.Wait()
		linkPreference, trialSpeedup, link.SetupTimeout = all, 1, setup
	})
	return r
}

// setDown takes the named NICs' ports down, and brings the others up.
func (r *railRig) setDown(names string) {
	r.Do(func() {
		for _, nic := range r.NICs {
			nic.Ports[0].Attr.State = verbs.PortActive
			if strings.Contains(names, nic.Name) {
				nic.Ports[0].Attr.State = verbs.PortDown
			}
		}
	})
}

// setCut is like setDown, but the ports stay active.
func (r *railRig) setCut(names string) {
	r.Do(func() {
		for _, nic := range r.NICs {
			nic.Ports[0].Cut = strings.Contains(names, nic.Name)
		}
	})
}

// start runs a stream until finish. Its source stays at most two frames ahead of its sink, and sends no more frames than a lossy
// consumer's first credit covers. So however slow the machine is, only a fault can make it lose one.
func (r *railRig) start(memory gpu.Memory, size int, config Config) *railStream {
	name := fmt.Sprint("s", len(r.streams))
	config.Memory = func() (gpu.Memory, error) { return memory, nil }
	s := &railStream{Consumer: NewConsumer(r.nc, name, config), producer: NewProducer(r.nc, name, Config{Grace: new(r.grace), Options: r.options})}
	r.streams = append(r.streams, s)
	payload := func(n uint64) []byte { return bytes.Repeat([]byte{byte(n), byte(n >> 8)}, size/2) }
	source := pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: size}, Memory: memory, Slots: 16})
		for err == nil {
			select {
			case <-r.stop:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(time.Millisecond):
			}
			if s.newRing.Load() {
				out, err = env.NewOutput(pipeline.OutputConfig{Format: out.Format(), Memory: memory, Slots: out.Slots() + 1})
				s.newRing.Store(false)
			} else if n := s.sent.Load(); n < s.taken.Load()+2 && (config.Policy == flow.Lossless || n < uint64(config.Slots)) {
				var d pipeline.Draft
				if d, err = out.Claim(ctx); err == nil {
					s.sent.Add(1)
					err = cmp.Or(gpu.Copy(d.Data(), gpu.WrapBytes(payload(n)).Span()), d.Send(size))
				}
			}
		}
		return err
	})
	sink := pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		n, got := s.taken.Load(), make([]byte, size)
		if err := gpu.Copy(gpu.WrapBytes(got).Span(), f.Data()); err != nil || !bytes.Equal(got, payload(n)) {
			return fmt.Errorf("frame %d came in place of %d, or has changed: %w", f.Sequence(), n, err)
		}
		s.taken.Add(1)
		return nil
	})
	run := func(source pipeline.Source, sink pipeline.Sink) {
		p := pipeline.New(name, pipeline.WithLogger(slog.New(slog.NewTextHandler(&r.log, nil))))
		p.From(source).To(sink)
		r.running.Go(func() {
			ctx, cancel := context.WithTimeout(r.Context(), 2*time.Minute)
			defer cancel()
			if err := p.Run(ctx); err != nil && !r.mayFail {
				r.Error(err)
			}
		})
	}
	run(source, s.producer)
	run(s.Consumer, sink)
	return s
}

func (r *railRig) await(what string, done func() bool) {
	r.Helper()
	for start := time.Now(); !done(); time.Sleep(time.Millisecond) {
		if time.Since(start) > time.Minute || r.Failed() {
			r.Fatalf("still waiting for %s: the paths are %v\n%s", what, r.paths(), &r.log)
		}
	}
}

// paths counts the streams on each NIC, and on tcp.
func (r *railRig) paths() map[string]int {
	counts := map[string]int{}
	for _, s := range r.streams {
		if p := s.Report().Path; p != nil {
			counts[cmp.Or(strings.TrimSuffix(p.ConsumerNIC, ":1"), p.Link)]++
		}
	}
	return counts
}

// expect waits until the streams have the given paths, and each lossless one has had frames there.
func (r *railRig) expect(paths map[string]int) {
	r.Helper()
	r.await(fmt.Sprint(paths), func() bool { return maps.Equal(r.paths(), paths) })
	r.expectFrames()
}

// expectSpread is expect for eight streams on both NICs. It allows five and three, as offers that were asked for twice count twice.
func (r *railRig) expectSpread() {
	r.Helper()
	r.await("an even spread", func() bool { p := r.paths(); return p["a"]+p["b"] == 8 && min(p["a"], p["b"]) >= 3 })
	r.expectFrames()
}

func (r *railRig) expectFrames() {
	for _, s := range r.streams {
		from := s.taken.Load()
		r.await("frames", func() bool { return s.taken.Load() > from+2 || s.config.Policy != flow.Lossless })
	}
}

// finish ends the streams, and checks that each had every frame.
func (r *railRig) finish() {
	close(r.stop)
	r.running.Wait()
	for _, s := range r.streams {
		if report := s.Report(); report.Frames != s.sent.Load() || report.Offered != report.Frames {
			r.Errorf("%d frames were sent, and the report is %+v", s.sent.Load(), report)
		}
	}
}
