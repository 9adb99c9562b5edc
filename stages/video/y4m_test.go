package video

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

var clips = map[string]string{
	"footage-422.y4m":          "b3d59e16e288f67081f91b847a802b76",
	"small-420.y4m":            "0598f490de783d95cb26d77a8f234f54",
	"logo-444.y4m":             "e9bec5039c1cb2c03814cc222cbbca78",
	"photo-420-full-range.y4m": "7960e789021be4a3ef384ec7888fcb3a",
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func noise(n int, seed byte) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// roundTrip reads a Y4M file and writes it again. The format passes through JSON, as it does in a stream.
func roundTrip(ctx context.Context, file []byte) (*pipelinetest.Recording, []byte, error) {
	got, err := pipelinetest.Run(ctx, ReadY4M(iotest.HalfReader(bytes.NewReader(file)), Slots(2)))
	if err != nil {
		return got, nil, err
	}
	in := &pipelinetest.Source{Frames: got.Frames, Slots: 2}
	if err := json.Unmarshal(testenv.Must(json.Marshal(got.Format)), &in.Format); err != nil {
		return got, nil, err
	}
	var out bytes.Buffer
	err = pipelinetest.Into(ctx, in, WriteY4M(&out))
	return got, out.Bytes(), err
}

func TestRealClipsRoundTripByteForByte(t *testing.T) {
	for name, sum := range clips {
		file := testenv.Must(os.ReadFile(testenv.Sample(t, "video/"+name)))
		got, out, err := roundTrip(t.Context(), file)
		if err != nil || !bytes.Equal(out, file) {
			t.Errorf("%s changed: %v", name, err)
		}
		if have := fmt.Sprintf("%x", md5.Sum(bytes.Join(got.Payloads(), nil))); have != sum {
			t.Errorf("%s has the MD5 %s, want %s", name, have, sum)
		}
	}
}

func TestEveryHeaderRoundTripsByteForByte(t *testing.T) {
	for tags, size := range map[string]int{
		"W33 H17":                      867,
		"H17 W33 C420 F0:0":            867,
		"W33 H17 C420mpeg2 It A10:11":  867,
		"W33 H17 C420paldv F60:2 A0:1": 867,
		"W33 H17 C422 Ib":              1139,
		"W33 H17 C411 I?":              867,
		"W33 H17 C444 Im Znew":         1683,
		"W33 H17 C444alpha":            2244,
		"W33 H17 Cmono X\xff\xfe X":    561,
		"W33 H17 Cmono10":              1122,
		"W33 H17 C420p10":              1734,
		"W33 H17 C422p12":              2278,
		"W33 H17 XYSCSS=444P16":        3366,
		"W1 H1 C420p9":                 6,
		"W300 H200 XCOLORRANGE=FULL XA=1 XCOLORMATRIX=BT2020 XA=1": 90000,
	} {
		file := fmt.Appendf(nil, "YUV4MPEG2 %s\nFRAME\n%sFRAME Itii Xa\n%s", tags, noise(size, 1), noise(size, 2))
		got, out, err := roundTrip(t.Context(), file)
		if err != nil || len(got.Frames) != 2 || !bytes.Equal(out, file) {
			t.Errorf("%q: %d frames, beginning %.90q: %v", tags, len(got.Frames), out, err)
		}
	}
}

func TestFrameTagsOfAnyLengthSurviveAStageThatSetsMetadata(t *testing.T) {
	file := "YUV4MPEG2 W2 H1 F25:1 Cmono\nFRAME\nabFRAME Xa\ncdFRAME X" + strings.Repeat("a", 4000) + "\nefFRAME\ngh"
	label := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: env.Inputs()[0].Format})
		return func(ctx context.Context, f pipeline.Frame) error {
			return stagekit.Send(ctx, out, func(d pipeline.Draft) (int, error) {
				return copy(d.Data().Bytes(), f.Data().Bytes()), d.SetMetadata([]byte("FRAME Xmine"))
			})
		}, err
	})
	var out bytes.Buffer
	p := pipeline.New("tags")
	p.From(ReadY4M(strings.NewReader(file))).Then(label).To(WriteY4M(&out))
	if err := p.Run(t.Context()); err != nil || out.String() != file {
		t.Errorf("wrote %.100q: %v", &out, err)
	}
	got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader(file)))
	if err != nil || got.Formats[0].Metadata != nil || got.Frames[3].Captured.UnixMilli() != 120 {
		t.Errorf("got the formats %#v and the frames %.20v: %v", got.Formats, got.Frames, err)
	}
}

func TestAHandEditedFileReadsLikeACleanOne(t *testing.T) {
	got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader("\xef\xbb\xbfyuv4mpeg2  w2 h1\tCMONO \r\nFRAME\r\nabframe\ncd\r\n")))
	if l, _ := LayoutOf(got.Format); err != nil || l.String() != "2x1:mono" || fmt.Sprintf("%s", got.Payloads()) != "[ab cd]" {
		t.Errorf("got %s, %q, %v", l, got.Payloads(), err)
	}
}

func TestConcatenatedFilesMayEachHaveAByteOrderMark(t *testing.T) {
	const file = "\ufeffYUV4MPEG2 W2 H1 Cmono\nFRAME\nab"
	got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader(file+file)))
	if err != nil || fmt.Sprintf("%s", got.Payloads()) != "[ab ab]" {
		t.Errorf("got %q, %v", got.Payloads(), err)
	}
}

func TestBadInputFailsAfterItsWholeFrames(t *testing.T) {
	const good = "YUV4MPEG2 W2 H1 Cmono\nFRAME\nab"
	for _, c := range []struct {
		input, want string
		frames      int
	}{
		{"", "empty", 0},
		{"\x00\x00\x00 ftypisom", "not Y4M", 0},
		{strings.Repeat("a", 9000), "not Y4M", 0},
		{"YUV4MPEG2 W2 H", "cut off in its Y4M header", 0},
		{"YUV4MPEG2 X" + strings.Repeat("a", 9000), "over 4096 bytes", 0},
		{"YUV4MPEG2 W2\n", "a height", 0},
		{"YUV4MPEG2 W-2 H2\n", `"W-2"`, 0},
		{"YUV4MPEG2 W0 H2\n", "from 1 to", 0},
		{"YUV4MPEG2 W2 H2 F25\n", `"F25"`, 0},
		{"YUV4MPEG2 W2 H2 C423\n", "unknown colour space", 0},
		{"YUV4MPEG2 W2 H2 C420p32\n", "from 8 to 16", 0},
		{"YUV4MPEG2 W30000 H30000\n", "1 GiB", 0},
		{"YUV4MPEG2 W2000000000 H2000000000\n", "1 GiB", 0},
		{good + "FRA", "cut off in the FRAME line of frame 1", 1},
		{good + "FRAME\n", "cut off 0 bytes into frame 1", 1},
		{good + "FRAME\nc", "cut off 1 bytes into frame 1", 1},
		{good + "cFRAME\nde", "frame 1 begins with", 1},
		{good + "FRAMES\nde", "frame 1 begins with", 1},
		{good + "\nFRAME\nde", "frame 1 begins with", 1},
	} {
		got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader(c.input)))
		if wantError(t, err, c.want); len(got.Frames) != c.frames {
			t.Errorf("%.40q gave %d frames, want %d", c.input, len(got.Frames), c.frames)
		}
	}
	_, err := pipelinetest.Run(t.Context(), ReadY4M(io.MultiReader(strings.NewReader(good), iotest.ErrReader(syscall.EIO))))
	if !errors.Is(err, syscall.EIO) {
		t.Errorf("a failing disk gave %v", err)
	}
}

func TestLoop(t *testing.T) {
	const clip = "YUV4MPEG2 W1 H1 Cmono\nFRAME\naFRAME\nb"
	got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader(clip), Loop(), Frames(5)))
	if err != nil || string(bytes.Join(got.Payloads(), nil)) != "ababa" || got.Frames[4].Sequence != 4 || len(got.Formats) != 1 {
		t.Errorf("got %q in %d formats, %v", got.Payloads(), len(got.Formats), err)
	}
	if got, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader("YUV4MPEG2 W1 H1\n"), Loop())); err != nil || len(got.Frames) != 0 {
		t.Errorf("a clip with no frames gave %d, %v", len(got.Frames), err)
	}
	_, err = pipelinetest.Run(t.Context(), ReadY4M(bytes.NewBufferString(clip), Loop()))
	wantError(t, err, "cannot loop")
}

func TestADrainEndsAReadFromAStalledPipe(t *testing.T) {
	r, w, err := os.Pipe()
	testenv.NoError(t, err)
	defer r.Close()
	defer w.Close()
	testenv.Must(w.WriteString("YUV4MPEG2 W2 H1 Cmono\nFRAME\nabFRAME\nc"))
	p, frames := pipeline.New("test"), 0
	p.From(ReadY4M(r)).To(pipeline.SinkFunc(func(context.Context, pipeline.Frame) error {
		frames++
		p.Drain()
		return nil
	}))
	if err := p.Run(t.Context()); err != nil || frames != 1 {
		t.Errorf("got %d frames, %v", frames, err)
	}
}

func TestMemoryOfReaderAndWriter(t *testing.T) {
	const clip = "YUV4MPEG2 W1 H1 Cmono\nFRAME\na"
	cudatest.Both(t, func(t *testing.T, d *gpu.Device) {
		var out bytes.Buffer
		if err := pipelinetest.Into(t.Context(), ReadY4M(strings.NewReader(clip), InMemory(d.Pinned())), WriteY4M(&out)); err != nil || out.String() != clip {
			t.Errorf("through pinned memory: %q, %v", &out, err)
		}
		_, err := pipelinetest.Run(t.Context(), ReadY4M(strings.NewReader(clip), InMemory(d.Memory())))
		wantError(t, err, "stages.ToGPU")
		in := &pipelinetest.Source{Format: testenv.Must(Layout{Width: 1, Height: 1, Pixels: Mono}.Format()), Memory: d.Memory()}
		wantError(t, pipelinetest.Into(t.Context(), in, WriteY4M(io.Discard)), "stages.ToHost")
	})
}

func TestTheWriterKeepsOneFormat(t *testing.T) {
	const one, two = "YUV4MPEG2 W1 H1 Cmono\nFRAME\na", "YUV4MPEG2 W2 H1 Cmono\nFRAME\nbc"
	var out bytes.Buffer
	joined := one + "YUV4MPEG2 H1 W1 Cmono Xother\nFRAME\nz" + two
	wantError(t, pipelinetest.Into(t.Context(), ReadY4M(strings.NewReader(joined)), WriteY4M(&out)), "after 2 frames the video changed")
	if out.String() != one+"FRAME\nz" {
		t.Errorf("wrote %q", &out)
	}
}

func TestTheWriterRefusesWhatItCannotHold(t *testing.T) {
	for want, in := range map[string]*pipelinetest.Source{
		"needs video":         pipelinetest.Feed(pipeline.Format{Size: 4}),
		"cannot hold rgb24":   pipelinetest.Feed(testenv.Must(Layout{Width: 1, Height: 1, Pixels: RGB24}.Format())),
		"frame 0 has 1 bytes": pipelinetest.Feed(testenv.Must(Layout{Width: 2, Height: 1, Pixels: Mono}.Format()), []byte{1}),
	} {
		wantError(t, pipelinetest.Into(t.Context(), in, WriteY4M(io.Discard)), want)
	}
}

func TestAFullDiskLeavesWholeFrames(t *testing.T) {
	for _, width := range []int{10, singleWriteBytes} {
		header, frame := fmt.Sprintf("YUV4MPEG2 W%d H1 Cmono\n", width), "FRAME\n"+strings.Repeat("y", width)
		for _, extra := range []int{0, 3, 6, 9} {
			path := filepath.Join(t.TempDir(), "out.y4m")
			disk := &testenv.SmallDisk{File: testenv.Must(os.Create(path)), Room: len(header) + len(frame) + extra}
			err := pipelinetest.Into(t.Context(), ReadY4M(strings.NewReader(header+frame+frame)), WriteY4M(disk))
			disk.Close()
			if got := testenv.Must(os.ReadFile(path)); !errors.Is(err, syscall.ENOSPC) || string(got) != header+frame {
				t.Errorf("width %d, %d bytes over: left %d bytes, %v", width, extra, len(got), err)
			}
		}
	}
}

func TestAClosedPipeIsAnError(t *testing.T) {
	r, w, err := os.Pipe()
	testenv.NoError(t, err)
	defer w.Close()
	r.Close()
	if err := pipelinetest.Into(t.Context(), ReadY4M(strings.NewReader("YUV4MPEG2 W1 H1\n")), WriteY4M(w)); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("got %v", err)
	}
}

// mallocsPerFrame runs a pipeline of n frames, and counts its allocations, set-up included.
func mallocsPerFrame(t *testing.T, n int, run func() error) float64 {
	t.Helper()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	testenv.NoError(t, run())
	runtime.ReadMemStats(&after)
	return float64(after.Mallocs-before.Mallocs) / float64(n)
}

func TestAFrameCostsNoAllocation(t *testing.T) {
	const n = 5000
	clip := "YUV4MPEG2 W100 H50 Cmono\n" + strings.Repeat("FRAME\n"+strings.Repeat("y", 5000), n)
	r, w, err := os.Pipe()
	testenv.NoError(t, err)
	defer r.Close()
	go func() {
		defer w.Close()
		_, _ = w.WriteString(clip) // a failure cuts the clip off, which the reader reports
	}()
	for name, input := range map[string]io.Reader{"file": strings.NewReader(clip), "pipe": r} {
		if got := mallocsPerFrame(t, n, func() error {
			return pipelinetest.Into(t.Context(), ReadY4M(input, Slots(4)), WriteY4M(io.Discard))
		}); got > 0.2 {
			t.Errorf("%.2f allocations a frame from a %s", got, name)
		}
	}
}

func FuzzY4M(f *testing.F) {
	f.Add([]byte("YUV4MPEG2 W2 H1 F25:1 Ip A1:1 Cmono XCOLORRANGE=FULL\nFRAME\nabFRAME Itii\ncd"))
	f.Add([]byte("YUV4MPEG2 W1 H1 C420p10 XYSCSS=420P10\r\nFRAME\nabcdefYUV4MPEG2 W1 H1\n"))
	f.Fuzz(func(t *testing.T, file []byte) {
		first, out, err := roundTrip(t.Context(), file)
		if err != nil && strings.Contains(err.Error(), "panic") {
			t.Fatal(err)
		}
		if err != nil || len(first.Formats) != 1 {
			return
		}
		second, again, err := roundTrip(t.Context(), out)
		if err != nil || !bytes.Equal(again, out) || !bytes.Equal(bytes.Join(first.Payloads(), nil), bytes.Join(second.Payloads(), nil)) {
			t.Fatalf("%q was written as %q, and that as %q: %v", file, out, again, err)
		}
	})
}
