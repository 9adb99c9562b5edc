package audit

import (
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
)

func TestVerdicts(t *testing.T) {
	const payload = 1_000_000
	by := func(link string, zeroCopy bool) []bytecount.Count {
		return []bytecount.Count{{Flow: bytecount.Flow{Link: link, ZeroCopy: zeroCopy}, Bytes: payload}}
	}
	for want, r := range map[string]Report{
		"Zero-copy: 0.0090 copies":     {Streams: by("rdma", true), Sockets: Traffic{4000, 5000}},
		"Zero-copy: 0 copies":          {Streams: by("local", true), CUDA: &CUDA{DeviceToDevice: payload}},
		"but the NIC is emulated":      {Streams: by("rdma", true), softRoCE: []string{"rxe0"}},
		"Not zero-copy: 0.0200 copies": {Streams: by("rdma", true), CUDA: &CUDA{DeviceToHost: payload / 50}},
		"when frames are small":        {Streams: by("rdma", true), Sockets: Traffic{Out: payload / 20}},
		"Not zero-copy: 3.00 copies per payload byte: 1.00 through sockets, 1.00 through files and pipes, 1.00 by CUDA": {
			Streams: by("tcp", false), Sockets: Traffic{In: payload}, Files: Traffic{Out: payload}, CUDA: &CUDA{HostToDevice: payload},
		},
		"Not zero-copy: no copy was seen in this process, but the stream reports one: one end of an rdma": {Streams: by("rdma", false)},
		"Unknown: no copy was seen, but the audit could not see CUDA's copies":                            {Streams: by("rdma", true), blindSpot: "CUDA's copies"},
		"Unknown: no payload was streamed":                                                                {hasCounters: true},
	} {
		if r.setVerdict(); !strings.Contains(r.String(), want) {
			t.Errorf("want %q, not:\n%v", want, &r)
		}
	}
}

func TestDelaysAreSummedOverCPUs(t *testing.T) {
	a, b := delayHistogram{Sum: 98 * 1500, Max: 2000}, delayHistogram{Sum: 2_053_000, Max: 1_030_000}
	a.Buckets[10], b.Buckets[19] = 98, 2
	if got, want := *summarize([]delayHistogram{a, b}), (Delay{Count: 100, Mean: 22, P50: 2.048, P99: 1030, Max: 1030}); got != want {
		t.Errorf("%+v, want %+v", got, want)
	}
}
