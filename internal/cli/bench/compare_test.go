package bench

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

func TestCompareDirectAndStagedOnMock(t *testing.T) {
	type site struct {
		producer, consumer End
		from, to           *verbstest.NIC
	}
	onlyStages := func(n *verbstest.NIC) { n.NoDMABuf, n.NoPeerMem = true, true }
	for name, c := range map[string]struct {
		change func(*site)
		paths  []string // "" for a variant that is not possible
		err    string
	}{
		"two GPUs":                 {func(*site) {}, []string{"dmabuf dmabuf", "dmabuf staged", "staged dmabuf", "staged staged"}, ""},
		"the producer only stages": {func(s *site) { onlyStages(s.from) }, []string{"", "", "staged dmabuf", "staged staged"}, ""},
		"the consumer only stages": {func(s *site) { onlyStages(s.to); s.producer.GPU = nil }, []string{"", "host staged"}, "only 1 of the 2"},
		"the producer has a mode":  {func(s *site) { _ = s.producer.Options.Set(config.RDMAMode, "peermem") }, []string{"peermem dmabuf", "peermem staged"}, ""},
		"no GPU":                   {func(s *site) { s.producer.GPU, s.consumer.GPU = nil, nil }, nil, "only a ring on a GPU"},
	} {
		t.Run(name, func(t *testing.T) {
			cudatest.Install(t)
			s := site{from: verbstest.NewNIC("from", "192.0.2.1"), to: verbstest.NewNIC("to", "192.0.2.2")}
			fabric, url := verbstest.Install(t, s.from, s.to), proctest.NATS(t)
			fabric.RetryTimeout = proctest.Patience
			device := fabric.AttachGPU(t, verbstest.GPUOptions{})
			for nic, e := range map[string]*End{"from": &s.producer, "to": &s.consumer} {
				*e = End{Stream: control.Stream{Conn: proctest.Connect(t, url), Name: "a"}, GPU: device, Options: config.NewValues(config.Flags), Logger: slog.New(slog.DiscardHandler)}
				testenv.NoError(t, e.Options.Set(config.Device, nic))
				testenv.NoError(t, e.Options.Set(config.Slots, "4"))
			}
			fabric.Do(func() { c.change(&s) })
			ctx, stop := context.WithCancel(t.Context())
			served := make(chan error, 1)
			go func() { served <- s.producer.Serve(ctx) }()
			got, err := s.consumer.Compare(ctx, Plan{Sizes: []int{5000}, Pass: 10 * time.Millisecond, Only: "verify", Progress: func(int, int, string) {}})
			stop()
			testenv.NoError(t, <-served)

			var paths []string
			for _, v := range got.Variants {
				if v.Error != "" {
					if paths = append(paths, ""); !strings.Contains(v.Error, "no peermem") {
						t.Errorf("%v: the reason is %s", v.Modes, v.Error)
					}
				} else if r := v.Results[0]; r.Verified > 0 && r.Path.Link == "rdma" {
					paths = append(paths, r.Path.Producer+" "+r.Path.Consumer)
				}
			}
			if !slices.Equal(paths, c.paths) || (err == nil) != (c.err == "") || !strings.Contains(fmt.Sprint(err), c.err) {
				t.Errorf("got %q and %v, want %q and %q", paths, err, c.paths, c.err)
			}
		})
	}
}

func TestComparisonAdvises(t *testing.T) {
	variant := func(producer, consumer string, small, large float64) Variant {
		path := &stages.Path{Link: "rdma", Producer: producer, Consumer: consumer}
		return Variant{Modes: Modes{producer, consumer}, Results: []Result{
			{FrameBytes: 4096, BytesPerSecond: small, Path: path}, {FrameBytes: 1 << 20, BytesPerSecond: large, Path: path},
		}}
	}
	direct := variant("direct", "direct", 2e9, 4e9)
	for want, others := range map[string][]Variant{
		"\n\nFor frames of 1 MiB, --rdma-mode staged at the producer has 2.5 times the rate.\n": {
			variant("direct", "staged", 1e9, 3e9), variant("staged", "direct", 2.1e9, 10e9), variant("staged", "staged", 1e9, 10.5e9),
		},
		"\n\nFor frames of 4 KiB, --rdma-mode staged at both ends has 1.5 times the rate.\n": {
			{Modes: Modes{"direct", "staged"}, Error: "no room"}, variant("staged", "staged", 3e9, 1e9),
		},
		"leave out --rdma-mode.\n": {variant("direct", "staged", 2.1e9, 1e9)},
	} {
		if got := (Comparison{append([]Variant{direct}, others...)}).String(); !strings.HasSuffix(got, want) {
			t.Errorf("got\n%swant it to end with %q", got, want)
		}
	}
}
