package clock

import "time"

// leapSeconds lists how far TAI has been ahead of UTC, newest first, from the IERS's leap-seconds.list.
var leapSeconds = []struct {
	year  int
	month time.Month
	ahead time.Duration
}{
	{2017, 1, 37 * time.Second},
	{2015, 7, 36 * time.Second},
	{2012, 7, 35 * time.Second},
	{2009, 1, 34 * time.Second},
	{2006, 1, 33 * time.Second},
	{1999, 1, 32 * time.Second},
}

// TAIToUTC converts by the table of leap seconds. For a time before 1999 it returns the time itself, and false.
func TAIToUTC(tai time.Time) (time.Time, bool) {
	for _, leap := range leapSeconds {
		if utc := tai.Add(-leap.ahead); !utc.Before(time.Date(leap.year, leap.month, 1, 0, 0, 0, 0, time.UTC)) {
			return utc, true
		}
	}
	return tai, false
}

// A Kernel is what NTP or PTP has told the kernel about this host's clock.
type Kernel struct {
	// TAI is how far TAI is ahead of UTC now, or 0 if that has not been set.
	TAI          time.Duration
	Synchronized bool
	// Error is the estimated distance from UTC of a clock that is synchronised.
	Error time.Duration
}

// ReadKernel makes a system call.
var ReadKernel = readKernel
