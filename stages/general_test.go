package stages_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
)

func refused(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

// inEachMemory runs a test on the host, on the mock GPU and on the real one.
func inEachMemory(t *testing.T, test func(*testing.T, gpu.Memory)) {
	t.Run("host", func(t *testing.T) { test(t, gpu.Host) })
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) { test(t, d.Memory()) })
}

// A timetable is a source for tests in a synctest bubble. It sends a one-byte frame, captured then,
// at each of the given milliseconds, and ends a minute later. If it is live it never waits for a slot.
type timetable struct {
	at    []int
	slots int
	live  bool
	rate  pipeline.Rate
}

func (s timetable) Produce(ctx context.Context, env *pipeline.Env) error {
	start := time.Now()
	out, err := env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1, Rate: s.rate}, Slots: s.slots, Live: s.live})
	if err != nil {
		return err
	}
	for i, ms := range s.at {
		at := start.Add(time.Duration(ms) * time.Millisecond)
		time.Sleep(time.Until(at))
		d, ok := out.TryClaim()
		if !ok && s.live {
			env.Drop("source_overrun", 1)
			continue
		}
		if !ok {
			if d, err = out.Claim(ctx); err != nil {
				return err
			}
		}
		d.Data().Bytes()[0] = byte(i)
		d.SetCaptured(at)
		if err := d.Send(1); err != nil {
			return err
		}
	}
	time.Sleep(time.Minute)
	return nil
}
