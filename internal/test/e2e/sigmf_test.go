package e2e

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/test/proctest"
)

// The annotations are over the 1 MiB of a NATS message, even when compressed.
func TestManySigMFAnnotationsCrossAStream(t *testing.T) {
	t.Parallel()
	d, random, annotations := newDesk(t, "host"), rand.New(rand.NewPCG(1, 2)), make([]string, 30000)
	for i := range annotations {
		annotations[i] = fmt.Sprintf(`{"core:sample_start": %d, "core:sample_count": %d, "core:uuid": "%x%x", "core:freq_lower_edge": %d}`,
			1<<60+10*i, random.IntN(5000), random.Uint64(), random.Uint64(), random.Int32())
	}
	d.write("in.sigmf-data", strings.Repeat("IQ", 10*len(annotations)))
	in := d.write("in.sigmf-meta", `{"global": {"core:datatype": "ci8", "core:offset": 1152921504606846976},
		"annotations": [`+strings.Join(annotations, ",")+`]}`)
	type metadata struct {
		Global struct {
			Offset uint64 `json:"core:offset"`
		}
		Annotations []struct {
			Start uint64 `json:"core:sample_start"`
			Count uint64 `json:"core:sample_count"`
			UUID  string `json:"core:uuid"`
		}
	}
	got := proctest.ReadJSON[metadata](t, d.convey([]string{in}, "out.sigmf-meta"))
	if !reflect.DeepEqual(got, proctest.ReadJSON[metadata](t, in)) {
		t.Errorf("got the offset %d and %d annotations, or other ones", got.Global.Offset, len(got.Annotations))
	}
}

func TestARecordingsDateIsNotReportedAsLatency(t *testing.T) {
	t.Parallel()
	d, start := newDesk(t, "host"), time.Now()
	d.write("in.sigmf-data", "IQ")
	in := d.write("in.sigmf-meta", fmt.Sprintf(`{"global": {"core:datatype": "ci8", "core:sample_rate": 1}, "captures": [{"core:datetime": %q}]}`,
		start.Add(-20*time.Second).UTC().Format(time.RFC3339Nano)))
	producer, consumer := d.producer(in).Start(), d.consumer().Start()
	consumer.Exits(0)
	producer.Exits(0)
	report := proctest.ReadJSON[struct {
		Latency struct{ Max float64 } `json:"latency_us"`
	}](t, consumer.ReportFile())
	if worst := time.Duration(report.Latency.Max * 1e3); worst <= 0 || worst > time.Since(start) {
		t.Errorf("a latency of %v, in a run of %v", worst, time.Since(start))
	}
}
