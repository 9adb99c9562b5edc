package main

import (
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages/video"
)

// It runs the kernel where there is a GPU, and the Go version elsewhere.
func TestEdges(t *testing.T) {
	path := filepath.Join(t.TempDir(), "edges.png")
	clip := "YUV4MPEG2 W3 H2 C444\nFRAME\n\x10\x10\x20\x11\x90\x20" + strings.Repeat("\x80", 12)
	testenv.NoError(t, run(t.Context(), video.ReadY4M(strings.NewReader(clip)), path))
	file, err := os.Open(path)
	testenv.NoError(t, err)
	defer file.Close()
	picture, err := png.Decode(file)
	testenv.NoError(t, err)
	var got []uint32
	for i := range 6 {
		r, _, _, _ := picture.At(i%3, i/3).RGBA()
		got = append(got, r>>8)
	}
	if want := []uint32{0, 0, 64, 4, 255, 255}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
