package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// Picture n is 48 by 16, and its first n%4 tiles are white.
func TestDetector(t *testing.T) {
	clip := "YUV4MPEG2 W48 H16 C444\n"
	for n := range 40 {
		row := strings.Repeat("\xeb", n%4*16) + strings.Repeat("\x10", 48-n%4*16)
		clip += "FRAME\n" + strings.Repeat(row, 16) + strings.Repeat("\x80", 2*48*16)
	}
	boxes := []string{"[]", "[[0 0 16 16]]", "[[0 0 16 16] [16 0 16 16]]", "[[0 0 16 16] [16 0 16 16] [32 0 16 16]]"}
	for preview, written := range map[string]bool{"hits.png": true, "no such folder/hits.png": false} {
		var out bytes.Buffer
		preview = filepath.Join(t.TempDir(), preview)
		testenv.NoError(t, run(t.Context(), strings.NewReader(clip), &out, preview))
		lines := json.NewDecoder(&out)
		for n := range 40 {
			var line struct {
				Sequence int
				Data     [][]int
			}
			if err := lines.Decode(&line); err != nil || line.Sequence != n || fmt.Sprint(line.Data) != boxes[n%4] {
				t.Fatalf("line %d is %+v, %v", n, line, err)
			}
		}
		if _, err := os.Stat(preview); written != (err == nil) {
			t.Errorf("%s: %v", preview, err)
		}
	}
}
