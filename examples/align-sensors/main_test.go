package main

import (
	"strings"
	"testing"
)

func TestEachRadarFrameGetsItsPicture(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), &out, 0); err != nil { // with no deadline, the machine's load cannot matter
		t.Fatal(err)
	}
	for text, want := range map[string]int{": 3 detections": 20, "345600 bytes": 17, "at +0 ms": 9, "no picture": 3, "nothing: 8\n": 1} {
		if got := strings.Count(out.String(), text); got != want {
			t.Errorf("%q occurs %d times, not %d, in\n%s", text, got, want, &out)
		}
	}
}
