package stream

import (
	"errors"
	"slices"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// The second stream starts while the host seems to have no NIC at all.
func TestStreamsReturnToAResetNICOnMock(t *testing.T) {
	r := newRailRig(t)
	a, b := r.NICs[0], r.NICs[1]
	r.Do(func() { r.NICs = r.NICs[:1] })
	r.start(gpu.Host, 4096, Config{})
	r.expect(map[string]int{"a": 1})

	r.Remove(a)
	r.start(gpu.Host, 4096, Config{})
	r.expect(map[string]int{"tcp": 2})
	r.Add(a)
	r.expect(map[string]int{"a": 2})

	r.Add(b)
	r.Remove(a)
	r.expect(map[string]int{"b": 2})
	r.finish()
}

func TestAProducerThatNamesItsMockNICMayChangeRingsDuringAnOutage(t *testing.T) {
	for name, c := range map[string]struct {
		begin, end func(*railRig, *verbstest.NIC)
	}{
		"port down": {func(r *railRig, _ *verbstest.NIC) { r.setDown("a") }, func(r *railRig, _ *verbstest.NIC) { r.setDown("") }},
		"reset":     {(*railRig).Remove, (*railRig).Add},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRailRig(t)
			r.options.Device = "a"
			a, s := r.NICs[0], r.start(gpu.Host, 64, Config{Options: r.options})
			r.expect(map[string]int{"a": 1})
			c.begin(r, a)
			r.expect(map[string]int{"tcp": 1})
			s.newRing.Store(true)
			r.await("the new ring", func() bool { return !s.newRing.Load() })
			r.expectFrames()
			c.end(r, a)
			r.expect(map[string]int{"a": 1})
			r.finish()
		})
	}
}

func TestAStrictProducerAwaitsAMockPortOnlyIfItHasAnotherLink(t *testing.T) {
	r := newRailRig(t)
	r.setDown("ab")
	buffer := testenv.Must(gpu.Host.Alloc(64))
	t.Cleanup(func() { testenv.NoError(t, buffer.Free()) })
	config, source := Config{Options: link.Options{RequireZeroCopy: true, OnFallback: func(string) {}}}, link.Source{Buffer: buffer, Slots: 1, SlotSize: 64}
	if _, _, err := config.listen(source, config.Options); !errors.Is(err, ErrNoPath) {
		t.Errorf("with no link at all: %v", err)
	}
	local := link.Kind{Name: link.Local, Listen: func(s link.Source, _ link.Options) (link.Listener, error) { // as between two GPUs
		return locallink.Kind.Listen(s, link.Options{})
	}}
	linkPreference = slices.Insert(linkPreference, 0, local)
	listeners, missing, err := config.listen(source, config.Options)
	testenv.NoError(t, errors.Join(err, closeAll(listeners)))
	if listeners[link.RDMA] == nil {
		t.Errorf("it will never offer rdma: %v", missing)
	}
}
