package radar

import (
	"math"
	"strings"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// date returns a capture's core:datetime. A time without a zone is UTC, the only zone that the standard allows.
func (s span) date() (time.Time, bool) {
	text := strings.Replace(strings.ToUpper(s.fields.text("core:datetime")), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05"} {
		if t, err := time.Parse(layout, text); err == nil && t.Year() >= 1900 && t.Year() < 2200 {
			return t, true
		}
	}
	return time.Time{}, false
}

const year = 365 * 24 * time.Hour

// duration returns the duration of a number of samples, capped at a century, or 0 if the rate is unknown.
func duration(samples, rate float64) time.Duration {
	if rate == 0 {
		return 0
	}
	return time.Duration(math.Round(min(samples*1e9/rate, float64(100*year))))
}

// captureTimes assigns capture times to the frames of a SigMF recording.
type captureTimes struct {
	rate   float64
	starts []time.Time // of each capture; nil if there is neither a rate nor a date
	gaps   []bool      // whether there is a gap before each capture
	length time.Duration
}

func newCaptureTimes(parts []span, rate float64) captureTimes {
	c := captureTimes{rate: rate, starts: make([]time.Time, len(parts)), gaps: make([]bool, len(parts))}
	end, dated := time.Unix(0, 0), false
	for i, p := range parts {
		start := end
		if i > 0 && p.fields["core:global_index"] != nil {
			index, expected := p.globalIndex(), parts[i-1].globalIndex()+uint64(parts[i-1].count)
			c.gaps[i] = index != expected
			if lost := duration(float64(index-expected), rate); index > expected && lost < year { // otherwise the counter was reset
				start = end.Add(lost)
			}
		}
		if date, ok := p.date(); ok {
			for k := 0; k < i && !dated; k++ { // the first date also dates the earlier captures
				c.starts[k] = date.Add(c.starts[k].Sub(start))
			}
			c.gaps[i] = c.gaps[i] || dated && date.Sub(end).Abs() > duration(1, rate)
			start, dated = date, true
		}
		c.starts[i], end = start, start.Add(duration(float64(p.count), rate))
		c.length = max(c.length+end.Sub(start), end.Sub(c.starts[0]))
	}
	if rate == 0 && !dated {
		c.starts = nil
	}
	return c
}

// stamp sets the time and flags of a frame that starts the given number of samples into capture number part.
func (c *captureTimes) stamp(d pipeline.Draft, part int, samples int64) {
	if c.starts != nil {
		d.SetCaptured(c.starts[part].Add(duration(float64(samples), c.rate)))
	}
	if samples == 0 && c.gaps[part] {
		d.SetFlags(pipeline.Discontinuity)
	}
}

// nextLoop advances the times by the recording's length, for the next pass of [Loop].
func (c *captureTimes) nextLoop() {
	for i, start := range c.starts {
		c.starts[i] = start.Add(c.length)
	}
	c.gaps[0] = true
}

// dateOf converts a capture time to UTC, or returns the zero Time if it is not a real date. A time before 1999 is not:
// it comes from an undated recording, or from a sensor whose clock was never set.
func dateOf(captured time.Time, clock pipeline.Clock) time.Time {
	switch utc, ok := pipeline.TAIToUTC(captured); {
	case clock == pipeline.Realtime && captured.UTC().Year() >= 1999:
		return captured
	case clock == pipeline.TAI && ok:
		return utc
	}
	return time.Time{}
}
