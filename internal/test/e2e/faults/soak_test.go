//go:build linux

package faults

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/stages"
)

var (
	soakFor  = flag.Duration("soak", 12*time.Second, "how long TestSoak goes on causing faults")
	soakSeed = flag.Uint64("soak-seed", 1, "chooses TestSoak's faults")
)

const soakSlots = 64

// A soak is one stream under one random fault after another.
type soak struct {
	*rig
	rng     *rand.Rand
	s       *source
	relay   *relay
	grown   int           // rows, since the first format
	longest time.Duration // of the faults that must cost a lossless consumer nothing
	// The lasting consumers are there from the first frame to the last, and the others come and go.
	lossless, lossy  []*sink
	member, follower *sink
	passing, gone    []*sink
}

func TestSoak(t *testing.T) {
	t.Parallel()
	for name, resizing := range map[string]bool{"commands": false, "resizing": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, links[0])
			r.resizing = resizing
			runSoak(r)
		})
	}
}

func runSoak(r *rig) {
	k := &soak{rig: r, rng: rand.New(rand.NewPCG(*soakSeed, 0)), relay: r.relay(), longest: min(*soakFor/10, flow.DefaultGrace*6/10)}
	k.s = r.source(either(onVerbs, small, 64*width), append(k.relay.flags, "--wait=6", fmt.Sprint("--slots=", soakSlots), "--grace="+flow.DefaultGrace.String())...)
	k.lossless = []*sink{r.sink("--slots=4"), r.sink("--link=tcp", "--slots=16")}
	k.lossy = []*sink{r.sink("--policy=latest", "--slots=4"), r.sink("--link=tcp", "--policy=drop", "--slots=16")}
	k.member = r.sink("--group=workers", "--slots=4")
	k.follower = r.sink("--follow", "--slots=8")
	k.s.flow()
	for range 2 {
		k.passing = append(k.passing, k.newcomer())
	}

	faults, counts := k.faults(), map[string]int{}
	names := slices.Sorted(maps.Keys(faults))
	memory := r.memory(k.s.Process)
	for end := time.Now().Add(*soakFor); time.Now().Before(end); {
		k.rng.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		for _, name := range names {
			if time.Now().After(end) {
				break
			}
			counts[name]++
			faults[name]()
			for _, c := range k.present() {
				c.catchUp(k.s)
			}
		}
	}
	r.Logf("seed %d: %v", *soakSeed, counts)
	r.awaitConsumers(len(k.present()))
	r.checkMemory("the producer", k.s.Process, memory, 16+float64(soakSlots*k.grown*width>>20))
	k.s.closeInput()
	code := k.s.Wait()
	k.follower.Signal(syscall.SIGTERM)
	k.reconcile(k.s.endWith(either(code == 0, 0, exitMissing)), code == exitMissing)
}

func (k *soak) present() []*sink {
	return slices.Concat(k.lossless, k.lossy, []*sink{k.member, k.follower}, k.passing)
}

func (k *soak) pick(from []*sink) *sink { return from[k.rng.IntN(len(from))] }

func (k *soak) pause(longest time.Duration) { time.Sleep(time.Duration(k.rng.Int64N(int64(longest)))) }

func (k *soak) newcomer() *sink {
	kind := []string{"--group=workers", "--group=workers", "--policy=drop", "--policy=latest", "--policy=lossless"}[k.rng.IntN(5)]
	how := []string{"--link=" + k.link, "--link=tcp", "--shared-ring"}[k.rng.IntN(either(k.resizing, 2, 3))] // the recorder lacks that flag
	return k.sink(kind, how, fmt.Sprint("--slots=", 1+k.rng.IntN(16)))
}

func (k *soak) faults() map[string]func() {
	all := func(*wire) bool { return true }
	replace := func(end func(*sink)) func() {
		return func() {
			i := k.rng.IntN(len(k.passing))
			end(k.passing[i])
			k.gone, k.passing[i] = append(k.gone, k.passing[i]), k.newcomer()
		}
	}
	change := func() {
		rows := either(k.resizing && k.grown < 128, k.rng.IntN(2), 0)
		k.grown += rows
		k.s.change(rows)
	}
	// evict freezes a lossless consumer until the producer has gone on without it.
	evict := func(c *sink) {
		before := strings.Count(k.s.Log(), evictionOf(c))
		k.freeze(c.Process)
		k.eventually("the eviction", func() bool { return strings.Count(k.s.Log(), evictionOf(c)) > before })
		k.lossless[0].catchUp(k.s)
		thaw(c.Process)
	}
	faults := map[string]func(){
		"format changes": func() {
			for range 1 + k.rng.IntN(5) {
				change()
				k.pause(100 * time.Millisecond)
			}
		},
		"NATS killed": func() {
			k.server.Kill()
			change()
			k.pause(2 * k.longest)
			k.startNATS()
		},
		"NATS frozen": func() {
			k.freeze(k.server)
			k.pause(2 * k.longest)
			thaw(k.server)
		},
		"reset without NATS": func() {
			k.server.Kill()
			k.relay.reset(all)
			k.pause(k.longest / 2)
			k.startNATS()
		},
		"one socket reset": k.relay.resetNewest,
		"resets while rejoining": func() {
			for range 5 {
				change()
				k.relay.reset(all)
				k.pause(30 * time.Millisecond)
			}
		},
		"cut": func() {
			k.relay.cutAfter(k.rng.IntN(4 * large))
			change()
			if k.pause(k.longest); k.rng.IntN(2) == 0 {
				k.relay.reset(all)
			}
			k.relay.restore()
		},
		"producer frozen": func() {
			k.freeze(k.s.Process)
			k.pause(k.longest)
			thaw(k.s.Process)
		},
		"consumer frozen": func() {
			c := k.pick(k.present())
			k.freeze(c.Process)
			change()
			k.pause(k.longest)
			thaw(c.Process)
		},
		"lossy consumer frozen for long": func() {
			c := k.pick(k.lossy)
			k.freeze(c.Process)
			change()
			k.pause(3 * k.longest)
			thaw(c.Process)
		},
		"consumer slow": func() {
			c := k.pick(k.present())
			c.reading.Lock()
			defer c.reading.Unlock()
			k.pause(2 * k.longest)
		},
		"consumer killed":  replace(func(c *sink) { c.Kill() }),
		"consumer stopped": replace(func(c *sink) { c.Signal(syscall.SIGTERM); c.Exits(0) }),
	}
	if *soakFor > 3*flow.DefaultGrace {
		faults["follower evicted"] = func() { k.follower.lacks = true; evict(k.follower) }
		faults["lossless consumer evicted"] = func() {
			c := k.sink("--slots=4")
			c.more(1)
			evict(c)
			c.Exits(1, "evicted this consumer")
			k.gone = append(k.gone, c)
		}
	}
	return faults
}

func (k *soak) reconcile(sent stages.ProducerReport, producerSaysMissing bool) {
	k.follower.addsUp(sent)
	for _, c := range k.lossless {
		c.hasAll(sent)
	}
	for _, c := range k.lossy {
		c.addsUp(sent)
	}
	var shared []uint64
	var verified, unconfirmed, reconnects uint64
	lostWithConsumers := false
	dropped := map[string]uint64{}
	for _, c := range slices.Concat(k.present(), k.gone) {
		a, frames := k.accountOf(sent, c.Process), c.output()
		n, code := uint64(len(frames)), c.Wait()
		switch {
		case code == 0 || code == exitMissing:
			c.reconcile(sent)
		case a.State != "evicted" || n < a.Frames || n > a.Frames+a.Unconfirmed || code > 0 && c.Report().Frames != n:
			k.Errorf("a lost consumer wrote %d frames, and its account is %+v", n, a)
		case a.Policy == "lossless":
			lostWithConsumers = lostWithConsumers || a.Offered > a.Frames || a.Group == ""
		}
		switch {
		case a.Group != "":
			shared = append(shared, frames...)
		case a.Policy == "lossless" && n > 0 && (c.next()-frames[0] != n) != (code == exitMissing):
			k.Errorf("a lossless consumer has %d frames from %d to %d, and exited with %d", n, frames[0], c.next()-1, code)
		case n > 0 && accounted(a) < c.next()-frames[0]:
			k.Errorf("a consumer saw frames %d to %d go by, and its account is %+v", frames[0], c.next()-1, a)
		}
		verified, unconfirmed, reconnects = verified+uint64(len(frames)), unconfirmed+a.Unconfirmed, reconnects+a.Reconnects
		for cause, n := range a.Dropped {
			dropped[cause] += n
		}
	}
	slices.Sort(shared)
	if n := len(shared); len(slices.Compact(shared)) != n || sent.Groups[0].Offered != sent.Frames {
		k.Errorf("the group wrote a frame twice, or was not offered all %d: %+v", sent.Frames, sent.Groups)
	}
	if producerSaysMissing != lostWithConsumers || uint64(len(shared)) < sent.Frames && !producerSaysMissing {
		k.Errorf("the producer says that frames are missing: %v; the group has %d of %d", producerSaysMissing, len(shared), sent.Frames)
	}
	k.Logf("%d frames to %d consumers: %d verified, %d unconfirmed, dropped %v, %d reconnections",
		sent.Frames, len(sent.Consumers), verified, unconfirmed, dropped, reconnects)
}
