package clock

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

func TestTheLeapSecondsAreThoseOfTheIERS(t *testing.T) {
	list, err := os.ReadFile("/usr/share/zoneinfo/leap-seconds.list")
	if err != nil { // its last lines, for a machine without tzdata
		list = []byte("3550089600 35\n3644697600 36\n3692217600 37\n")
	}
	checked := 0
	for line := range strings.Lines(string(list)) {
		var since1900, ahead int64
		if n, _ := fmt.Sscan(line, &since1900, &ahead); n < 2 || ahead < 33 {
			continue
		}
		midnight := time.Unix(since1900-2208988800, 0)
		for utc, ahead := range map[time.Time]int64{midnight: ahead, midnight.Add(-time.Second): ahead - 1} {
			if got, ok := TAIToUTC(utc.Add(time.Duration(ahead) * time.Second)); !ok || !got.Equal(utc) {
				t.Errorf("got %s for %s", got, utc)
			}
		}
		checked++
	}
	if _, ok := TAIToUTC(time.Unix(1000, 0)); ok || checked < 3 {
		t.Errorf("1970 is converted (%t), or only %d leap seconds were checked", ok, checked)
	}
}
