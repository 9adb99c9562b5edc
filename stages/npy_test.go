package stages_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/radar"
)

// npyDisk is a file with limited room, which shows its contents to a check after every write.
type npyDisk struct {
	*os.File
	room  int64
	check func(header string, data []byte)
}

func newNPYDisk(t *testing.T) *npyDisk {
	file, err := os.Create(filepath.Join(t.TempDir(), "out.npy"))
	testenv.NoError(t, err)
	t.Cleanup(func() { file.Close() })
	return &npyDisk{file, 1 << 30, func(string, []byte) {}}
}

func (d *npyDisk) WriteAt(p []byte, at int64) (int, error) {
	n, err := d.File.WriteAt(p[:min(int64(len(p)), d.room-at)], at)
	if d.check(d.contents()); n < len(p) {
		err = syscall.ENOSPC
	}
	return n, err
}

func (d *npyDisk) contents() (header string, data []byte) {
	file, err := os.ReadFile(d.Name())
	end := 10 + int(file[8]) + int(file[9])<<8
	if err != nil || !bytes.HasPrefix(file, []byte("\x93NUMPY\x01\x00")) || end%64 != 0 || file[end-1] != '\n' {
		panic(fmt.Sprintf("not a .npy file: %q, %v", file, err))
	}
	return strings.TrimSpace(string(file[10:end])), file[end:]
}

func TestNPYHoldsAnyFormat(t *testing.T) {
	for _, c := range []struct {
		format             pipeline.Format
		frames             []string
		descr, shape, data string
	}{
		{pipeline.Format{Type: pipeline.Float32, Shape: []int{1, 2}}, []string{"abcdefgh", "ijklmnop"}, "<f4", "2, 1, 2", "abcdefghijklmnop"},
		{pipeline.Format{Type: pipeline.ComplexInt16, Shape: []int{2}}, []string{"abcdefgh"}, "<i2", "1, 2, 2", "abcdefgh"},
		{pipeline.Format{Kind: radar.IQKind, Type: pipeline.ComplexInt16, Shape: []int{2}}, []string{"abcdefgh", "ijkl"}, "<i2", "3, 2", "abcdefghijkl"},
		{pipeline.Format{Kind: radar.IQKind, Type: pipeline.Int16, Shape: []int{2}}, []string{"ab", "", "cdef"}, "<i2", "3,", "abcdef"},
		{pipeline.Format{Kind: stages.BatchKind, Shape: []int{2, 2}, Strides: []int{3, 1}, Size: 6}, []string{"ab.cd.", "ef."}, "|u1", "3, 2", "abcdef"},
		{pipeline.Format{Shape: []int{2, 2}, Strides: []int{3, 1}, Size: 6}, []string{"ab.cd."}, "|u1", "1, 2, 2", "abcd"},
		{pipeline.Format{Type: pipeline.Uint16, Shape: []int{2, 2}, Strides: []int{2, 4}}, []string{"aabbccdd"}, "<u2", "1, 2, 2", "aaccbbdd"},
		{pipeline.Format{Shape: []int{2}, Size: 4}, []string{"ab.."}, "|u1", "1, 2", "ab"},
		{pipeline.Format{Type: pipeline.Complex64, Shape: []int{3}}, nil, "<c8", "0, 3", ""},
	} {
		disk, in := newNPYDisk(t), pipelinetest.Feed(c.format)
		for _, f := range c.frames {
			in.Frames = append(in.Frames, pipelinetest.Frame{Data: []byte(f)})
		}
		err := pipelinetest.Into(t.Context(), in, stages.WriteNPY(disk))
		want := fmt.Sprintf("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }", c.descr, c.shape)
		if header, data := disk.contents(); err != nil || header != want || string(data) != c.data {
			t.Errorf("%s: got %s %q, %v", c.format, header, data, err)
		}
	}
}

func TestNPYNeverCountsAFrameThatIsNotThere(t *testing.T) {
	disk, frame := newNPYDisk(t), make([]byte, 100)
	disk.room = 256 + 250
	disk.check = func(header string, data []byte) {
		var frames int
		if _, err := fmt.Sscanf(header[strings.Index(header, "("):], "(%d,", &frames); err != nil || 100*frames > len(data) {
			t.Errorf("%s over %d bytes", header, len(data))
		}
	}
	err := pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{}, frame, frame, frame), stages.WriteNPY(disk))
	if header, data := disk.contents(); !strings.Contains(fmt.Sprint(err), "after 2 whole frames: no space") || !strings.Contains(header, "(2, 100)") || len(data) != 200 {
		t.Errorf("on a full disk: %s over %d bytes, %v", header, len(data), err)
	}
}

func TestNPYRefusesAFrameThatEndsWithinARow(t *testing.T) {
	for _, format := range []pipeline.Format{{Shape: []int{2, 2}}, {Kind: stages.BatchKind, Shape: []int{2, 2}}} {
		disk := newNPYDisk(t)
		err := pipelinetest.Into(t.Context(), pipelinetest.Feed(format, []byte("abcd"), []byte("efg")), stages.WriteNPY(disk))
		if header, data := disk.contents(); !strings.Contains(fmt.Sprint(err), "frame 1 has 3 bytes") || string(data) != "abcd" {
			t.Errorf("%s: %s %q, %v", format, header, data, err)
		}
	}
}
