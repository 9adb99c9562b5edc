package main

import (
	"strings"
	"testing"
)

func TestFramesStayInTheSDKsMemory(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), &out); err != nil || strings.Count(out.String(), "own memory: true") != 8 {
		t.Errorf("got %v and\n%s", err, &out)
	}
}
