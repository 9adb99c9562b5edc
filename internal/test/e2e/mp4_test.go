//go:build unix

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// shownPictures returns the time base that ffmpeg gives a file, which is its frame period, and the MD5 of each picture.
func (f folder) shownPictures(name string) (period string, sums []string) {
	out, err := exec.Command(testenv.Tool(f, "ffmpeg"), "-v", "fatal", "-i", filepath.Join(f.path, name), "-fps_mode", "passthrough", "-f", "framemd5", "-").Output()
	testenv.NoError(f, err)
	for line := range strings.Lines(string(out)) {
		if fields := strings.Fields(line); fields[0] == "#tb" {
			period = fields[2]
		} else if line[0] != '#' {
			sums = append(sums, fields[5])
		}
	}
	return period, sums
}

func TestEveryCompressedFileIsRecordedAsMP4(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "ffmpeg")
	f := newFolder(t, proctest.NATS(t), `x265="-x265-params log-level=none:pools=none"
		ffmpeg -v error -f lavfi -i testsrc2=s=96x64:r=50:d=0.6 -pix_fmt yuv420p a.mp4 $x265 -pix_fmt yuv420p b.hevc -pix_fmt yuvj420p c.mjpg
		ffmpeg -v error -i a.mp4 -c copy -f mov a.MOV -c copy a.m2ts -c copy a.264 -c copy -f mpegts misnamed.mp4 -c copy a.mkv -c copy -f mp4 -movflags empty_moov fragments`)
	inputs := map[string]struct{ input, original, period string }{
		"mov":       {"a.MOV --live --wait 1", "a.mp4", "1/50"},
		"looped":    {"a.mp4 --loop --frames 60", "a.mp4", "1/50"},
		"m2ts":      {"a.m2ts", "a.mp4", "1/50"},
		"h264":      {"a.264", "a.mp4", "1/50"},
		"misnamed":  {"misnamed.mp4", "a.mp4", "1/50"},
		"hevc":      {"b.hevc", "b.hevc", "1/50"},
		"mjpeg":     {"c.mjpg --fps 60000/1001", "c.mjpg", "1001/60000"},
		"piped-mp4": {"fragments", "a.mp4", "1/50"},
		"piped-ts":  {"misnamed.mp4", "a.mp4", "1/50"},
		"piped-265": {"b.hevc", "b.hevc", "1/50"},
	}
	var lines string
	var producers []*proctest.Process
	for name, c := range inputs {
		if strings.HasPrefix(name, "piped") {
			producers = append(producers, f.shell(fmt.Sprintf("exec %q produce s.%s - --memory gpu < <(cat %s)", proctest.Bin(t, proctest.MockGPU), name, c.input)))
		} else {
			lines += fmt.Sprintf("s.%s %s\n", name, c.input)
		}
	}
	testenv.NoError(t, os.WriteFile(filepath.Join(f.path, "streams.txt"), []byte(lines), 0o666))
	producers = append(producers, f.shell("CUDA_VISIBLE_DEVICES= exec producer --streams streams.txt --slots 64"))
	f.shell(fmt.Sprintf("exec consumer 's.*' 'out-*.mp4' --memory host --policy lossless --wait %d", len(inputs))).Exits(0)
	for _, p := range producers {
		if log := p.Exits(0).Log(); strings.Contains(log, "the ring is in host memory") {
			t.Errorf("a producer of compressed files looked for a GPU:\n%s", log)
		}
	}
	originals := map[string][]string{}
	for name, c := range inputs {
		if originals[c.original] == nil {
			_, originals[c.original] = f.shownPictures(c.original)
		}
		want := originals[c.original]
		if name == "looped" {
			want = slices.Repeat(want, 2)
		}
		if period, got := f.shownPictures("out-" + name + ".mp4"); len(want) < 30 || !slices.Equal(got, want) || period != c.period {
			t.Errorf("%s: %d pictures of %d, at a period of %s", name, len(got), len(want), period)
		}
	}

	f.shell("exec producer s a.mkv").Exits(1, "the input is Matroska", "ffmpeg -i INPUT -c copy")
	f.shell("exec producer s a.mp4 --fps 30/0").Exits(2, "--fps 30/0")
	f.shell("exec producer s a.mp4 --memory gpu:99").Exits(3)
	f.shell("exec producer s a.mp4 --video-layout 2x2:mono").Exits(2, "compressed video describes itself")
	f.shell("exec producer raw pattern:video --video-layout 2x2:mono --frames 1")
	f.shell("exec consumer raw raw.mp4").Exits(1, "does not encode")
	if _, err := os.Stat(filepath.Join(f.path, "raw.mp4")); err == nil {
		t.Error("a refused recording left a file")
	}
}

func TestAnMP4RecordingSurvives(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "ffmpeg")
	f := newFolder(t, proctest.NATS(t), "ffmpeg -v error -f lavfi -i testsrc2=s=96x64:d=2.4 -pix_fmt yuv420p -g 3000 -bf 0 -f h264 long-gop.h264 -c:v mjpeg damaged.mov")

	// The camera stalls, with its pipe open, so only the timer can write the last fragment. The reader holds back the last picture.
	clip := readAll(t, filepath.Join(f.path, "long-gop.h264"))
	producer := proctest.Producer(t, f.url, "stalls", "-", "--memory", "host")
	camera := testenv.Must(producer.Cmd.StdinPipe())
	producer.Start()
	consumer := f.shell("exec consumer stalls killed.mp4 --memory host")
	testenv.Must(camera.Write(clip))
	last := bytes.LastIndex(clip, []byte{0, 0, 0, 1})
	proctest.Eventually(t, "the last whole picture is in the file", func() bool {
		file, _ := os.ReadFile(filepath.Join(f.path, "killed.mp4"))
		return bytes.HasSuffix(file, clip[last-16:last])
	})
	consumer.Kill()
	_, want := f.shownPictures("long-gop.h264")
	if _, got := f.shownPictures("killed.mp4"); !slices.Equal(got, want[:59]) {
		t.Errorf("after a kill, the file has %d pictures", len(got))
	}

	path := filepath.Join(f.path, "damaged.mov")
	file := readAll(t, path)
	file[bytes.Index(file[len(file)/2:], []byte("\xff\xd8\xff"))+len(file)/2] = 0
	testenv.NoError(t, os.WriteFile(path, file, 0o666))
	f.shell("exec producer gap damaged.mov")
	f.shell("exec consumer gap gap.mp4 --memory host").Exits(4)
	if _, got := f.shownPictures("gap.mp4"); len(got) != 59 {
		t.Errorf("with one picture damaged, the file has %d", len(got))
	}
}

func TestAFollowerWithNothingButFailuresEnds(t *testing.T) {
	t.Parallel()
	f := newFolder(t, proctest.NATS(t), "true")
	f.shell("exec producer cam.a pattern:video --video-layout 2x2:mono --live --fps 10 --memory host")
	f.shell("exec consumer 'cam.*' --follow --process spectrum --duration 10ms --memory host").Exits(1, "no stream gave a frame, and cam.a failed")
}

func TestAChangeOfSizeStartsTheNextFileAtOnce(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "ffmpeg")
	f := newFolder(t, proctest.NATS(t), `for size in 96x64 64x48; do ffmpeg -v error -f lavfi -i testsrc2=s=$size:d=0.4 -c:v libx264 -pix_fmt yuv420p $size.ts; done
		cat 96x64.ts 64x48.ts >all.ts`)
	f.shell("exec producer cam.a all.ts --wait 2")
	raw := f.shell("exec consumer 'cam.*' '*.raw' --process decode --memory host")
	f.shell("exec consumer 'cam.*' '*.y4m' --memory host").Exits(0, "none dropped")
	raw.Exits(0, "none dropped")
	for name, original := range map[string]string{"a": "96x64.ts", "a~2": "64x48.ts"} {
		_, want := f.shownPictures(original)
		if _, got := f.shownPictures(name + ".y4m"); len(want) != 10 || !slices.Equal(got, want) {
			t.Errorf("%s.y4m has %d pictures of %d", name, len(got), len(want))
		}
	}
	if files := f.contents(); len(files["a.raw"]) != 10*96*64*3/2 || len(files["a~2.raw"]) != 10*64*48*3/2 {
		t.Errorf("the raw files have %d and %d bytes", len(files["a.raw"]), len(files["a~2.raw"]))
	}
}

func TestAChangeOfCodecStartsTheNextFileAtOnce(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "ffmpeg")
	f := newFolder(t, proctest.NATS(t), `ffmpeg -v error -f lavfi -i testsrc2=s=96x64:d=0.4 -c:v libx264 -pix_fmt yuv420p a.ts -c:v libx265 -x265-params log-level=none:pools=none -pix_fmt yuv420p b.ts
		cat a.ts b.ts a.ts >all.ts`)
	f.shell("exec producer cam.a all.ts")
	f.shell("exec consumer 'cam.*' '*.mp4' --memory host").Exits(0, "none dropped")
	for recording, original := range map[string]string{"a.mp4": "a.ts", "a~2.mp4": "b.ts", "a~3.mp4": "a.ts"} {
		_, want := f.shownPictures(original)
		if _, got := f.shownPictures(recording); len(want) != 10 || !slices.Equal(got, want) {
			t.Errorf("%s has %d pictures of %d", recording, len(got), len(want))
		}
	}
}
