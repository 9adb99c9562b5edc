package capture

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/packet"
	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestALoopingCapturesTimesGoOnCounting(t *testing.T) {
	for name, c := range map[string]struct {
		*recording
		period time.Duration
	}{
		"dca1000": {recordDCA(seeded(1), 4*1456, 3), 4 * time.Microsecond}, // a packet arrives each microsecond
		"vita49":  {usualRadio.record(seeded(1), 700, hundreds(21)...), 700 * time.Microsecond},
		"rtp":     {usualCamera().record(seeded(1), 3), 3003 * time.Second / 90000},
	} {
		o := c.play(t, c.packets, Loop(), Frames(8))
		if o.err != nil || len(o.Frames) != 8 {
			t.Fatalf("%s: %d frames: %v", name, len(o.Frames), o.err)
		}
		for i, f := range o.Frames {
			if got, want := f.Captured.Sub(o.Frames[0].Captured), time.Duration(i)*c.period; (got - want).Abs() > 10 {
				t.Errorf("%s: frame %d is %v after the first, want %v", name, i, got, want)
			}
		}
	}
}

// State that is kept between passes, or a file that changes, can make a later pass yield nothing.
func TestALoopEndsAfterAPassWithNoFrame(t *testing.T) {
	r, passes := recordDCA(seeded(1), 4*1456, 3), 0
	from := Packets{seekable: true, open: func(context.Context, *Packets) (packet.Reader, error) {
		passes++
		if passes > 2 {
			return nil, errors.New("the receiver is still looping")
		}
		packets := [][][]byte{r.packets, r.packets[:3]}[passes-1]
		return packet.OpenFile(bytes.NewReader(pt.Capture(t, dcaPort, packets...)), packet.Flow{}, false)
	}}
	if o := runReceiver(t, r.receiver(from, Loop())); o.err != nil || len(o.Frames) != 3 || passes != 2 {
		t.Errorf("%d frames in %d passes: %v", len(o.Frames), passes, o.err)
	}
}

func TestACaptureMadeSecondsAgoAddsNoLatency(t *testing.T) {
	start, radio := time.Now(), usualRadio
	radio.seconds = start.Unix() - 20
	r := radio.record(seeded(1), 100, hundreds(3)...)
	receiver := r.receiver(fromBytes(pt.Capture(t, 4991, r.packets...)), Bits(12))
	if err := pipelinetest.Into(t.Context(), receiver, pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		if f.Captured().Unix() != radio.seconds || f.Ingested().Before(start) {
			t.Errorf("captured at %v and ingested at %v, in a run from %v", f.Captured(), f.Ingested(), start)
		}
		return nil
	})); err != nil {
		t.Fatal(err)
	}
}
