package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"image"
	"image/png"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A desk is a server, a folder, and the memory in which both ends of a stream keep their rings.
type desk struct {
	t                *testing.T
	url, dir, memory string
}

func newDesk(t *testing.T, memory string) desk {
	return desk{t, proctest.NATS(t), t.TempDir(), memory}
}

func onHostAndGPU(t *testing.T, test func(*testing.T, desk)) {
	t.Run("host", func(t *testing.T) { test(t, newDesk(t, "host")) })
	t.Run("GPU", func(t *testing.T) {
		cudatest.Real(t)
		test(t, newDesk(t, "gpu"))
	})
}

func (d desk) path(name string) string { return filepath.Join(d.dir, name) }

func (d desk) write(name, text string) string {
	testenv.NoError(d.t, os.WriteFile(d.path(name), []byte(text), 0o666))
	return d.path(name)
}

func (d desk) producer(args ...string) *proctest.Process {
	return proctest.Producer(d.t, d.url, append([]string{"r", "--memory", d.memory}, args...)...)
}

func (d desk) consumer(args ...string) *proctest.Process {
	return proctest.Consumer(d.t, d.url, append([]string{"r", "--memory", d.memory}, args...)...)
}

// convey streams an input to an output in the folder, and returns its path.
func (d desk) convey(input []string, output string, flags ...string) string {
	d.t.Helper()
	producer := d.producer(append(input, "--timeout", "1m")...).Start()
	d.consumer(append(flags, d.path(output), "--timeout", "1m")...).Start().Exits(0)
	producer.Exits(0)
	return d.path(output)
}

var npyHeader = regexp.MustCompile(`^{'descr': '(.*)', 'fortran_order': False, 'shape': \((.*)\), } *\n$`)

// readNPY returns the array that the header counts.
func readNPY(t *testing.T, path, descr string) (shape []int, data []byte) {
	t.Helper()
	file := readAll(t, path)
	start := 10 + int(binary.LittleEndian.Uint16(file[8:]))
	m := npyHeader.FindStringSubmatch(string(file[10:start]))
	if !bytes.HasPrefix(file, []byte("\x93NUMPY\x01\x00")) || m == nil || m[1] != descr {
		t.Fatalf("the header is %q", file[:start])
	}
	size := int(descr[2] - '0')
	for text := range strings.SplitSeq(m[2], ", ") {
		n, _ := strconv.Atoi(text)
		shape, size = append(shape, n), size*n
	}
	if len(file) < start+size {
		t.Fatalf("%v needs %d bytes, and there are %d", shape, size, len(file)-start)
	}
	return shape, file[start:][:size]
}

func readPNG(t *testing.T, path string) image.Image {
	t.Helper()
	picture, err := png.Decode(bytes.NewReader(readAll(t, path)))
	testenv.NoError(t, err)
	return picture
}

func TestColourBarsBecomeRGBOnHostAndGPU(t *testing.T) {
	onHostAndGPU(t, func(t *testing.T, d desk) {
		bars := []string{"pattern:video", "--video-layout", "321x181:v210:bt2020", "--frames", "3"}
		r, g, b, _ := readPNG(t, d.convey(bars, "bars.png", "--process", "rgb")).At(60, 90).RGBA()
		if got := [3]uint32{r >> 8, g >> 8, b >> 8}; got != [3]uint32{191, 191, 0} {
			t.Errorf("the yellow bar is %v", got)
		}
		shape, data := readNPY(t, d.convey(bars, "tensor.npy", "--process", "rgb:80x0:float16:mean=0.5:std=0.5,batch:3"), "<f2")
		const minusOne = 0xbc00
		if blue := binary.LittleEndian.Uint16(data[2*((2*45+22)*80+15):]); !slices.Equal(shape, []int{3, 3, 45, 80}) || blue < minusOne-8 || blue > minusOne {
			t.Errorf("the shape is %v, and the yellow bar's blue %#x", shape, blue)
		}
	})
}

// ffmpeg packs a real clip, which must come back as the planes that it began as.
func TestRawVideoFromAPipe(t *testing.T) {
	d := newDesk(t, "host")
	packed, err := exec.Command(testenv.Tool(t, "ffmpeg"), "-v", "error", "-i", clipFile(t, "footage-422"), "-pix_fmt", "uyvy422", "-f", "rawvideo", "-").Output()
	testenv.NoError(t, err)
	producer := d.producer("-", "--video-layout", "640x360:UYVY422:fps=25")
	producer.Cmd.Stdin = bytes.NewReader(packed)
	producer.Start()
	d.consumer(d.path("out.y4m")).Start().Exits(0)
	producer.Exits(0)
	checkClip(t, d.path("out.y4m"), "footage-422")

	clip := d.write("clip.yuv", string(packed))
	d.producer(clip).Start().Exits(2, "add --video-layout")
	d.producer(clip, "--video-layout", "640x360:uvyv").Start().Exits(2, "uvyv")
	d.producer(clip, "--video-layout", "640x350:uyvy", "--wait", "0").Start().Exits(1, "is not 640x350:uyvy")
}

func TestAUsersKernelOnTheGPU(t *testing.T) {
	const source = "extern \"C\" __global__ void invert(unsigned char *out, const unsigned char *in, int n) {\r\n" +
		"  int i = blockIdx.x * blockDim.x + threadIdx.x;\r\n  if (i < n) out[i] = 255 - in[i];\r\n}\r\n"
	onHostAndGPU(t, func(t *testing.T, d desk) {
		kernel := "kernel:" + d.write("invert.cu", "\ufeff"+source)
		if d.memory == "host" {
			d.consumer("--process", kernel).Start().Exits(3, "needs a GPU")
			return
		}
		input := []string{d.write("in.raw", "\x00\x01\x02\x03\x04\xff"), "--video-layout", "3x1:mono"}
		if got := readAll(t, d.convey(input, "out.raw", "--process", kernel)); string(got) != "\xff\xfe\xfd\xfc\xfb\x00" {
			t.Errorf("got %v", got)
		}
		d.producer(input...).Start()
		d.consumer("--process", "kernel:"+d.write("bad.cu", strings.Replace(source, "255", "top", 1))).Start().Exits(1, "bad.cu(3)", "top")
	})
}

func TestAKilledRecordingStillOpens(t *testing.T) {
	scene := []string{"pattern:radar"}
	record := func(t *testing.T, input []string, output, grows string, size int64, flags ...string) desk {
		d := newDesk(t, "host")
		producer := d.producer(append(input, "--fps", "200")...).Start()
		consumer := d.consumer(append(flags, d.path(output))...).Start()
		proctest.Eventually(t, "some frames", func() bool {
			info, err := os.Stat(d.path(grows))
			return err == nil && info.Size() > size
		})
		consumer.Kill()
		producer.Kill()
		return d
	}
	t.Run("npy", func(t *testing.T) {
		d := record(t, scene, "out.npy", "out.npy", 1<<20)
		shape, got := readNPY(t, d.path("out.npy"), "<i2")
		want := readAll(t, d.convey(append(scene, "--frames", fmt.Sprint(shape[0])), "whole.raw"))
		if shape[0] < 3 || !bytes.Equal(got, want) {
			t.Errorf("the %d frames are not the scene's first", shape[0])
		}
	})
	t.Run("jsonl", func(t *testing.T) {
		d := record(t, scene, "out.jsonl", "out.jsonl", 1000, "--process", "range-doppler,cfar:1e-9")
		for line := range bytes.Lines(readAll(t, d.path("out.jsonl"))) {
			// The kernel may stop a write at a page's end, so the last line can lack its newline.
			if line[len(line)-1] == '\n' && len(detectionsIn(t, line)) == 0 {
				t.Errorf("no detections in %s", line)
			}
		}
	})
	t.Run("png", func(t *testing.T) {
		readPNG(t, record(t, scene, "out.png", "out.png", 0, "--process", "range-doppler").path("out.png"))
	})
	t.Run("sigmf", func(t *testing.T) {
		source := testenv.Sample(t, "iq/iqengine_0x0.sigmf-data")
		d := record(t, []string{source, "--loop"}, "out.sigmf-meta", "out.sigmf-data", 30000)
		got, once := readAll(t, d.convey([]string{d.path("out.sigmf-meta")}, "again.raw")), readAll(t, source)
		if len(got) < 30000 || !bytes.HasPrefix(bytes.Repeat(once, len(got)/len(once)+1), got) {
			t.Errorf("its %d bytes are not the source's", len(got))
		}
	})
}
