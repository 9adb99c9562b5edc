package video_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"image"
	"image/jpeg"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/test/cliptest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages/video"
)

// A probedStream is what ffprobe finds in a file's video. Its frames are in the order in which they are shown.
type probedStream struct {
	Streams []struct {
		Width, Height int
		Rate          string `json:"r_frame_rate"`
		Aspect        string `json:"sample_aspect_ratio"`
		Pixels        string `json:"pix_fmt"`
		Range         string `json:"color_range"`
		Matrix        string `json:"color_space"`
		Siting        string `json:"chroma_location"`
	}
	Frames []struct {
		Position int `json:"pkt_pos,string"` // it is left out for JPEG
		Key      int `json:"key_frame"`
	}
}

func probeStream(t *testing.T, path string) (p probedStream) {
	t.Helper()
	probe := exec.Command(testenv.Tool(t, "ffprobe"), "-v", "error", "-select_streams", "v", "-show_streams", "-show_entries", "frame=pkt_pos,key_frame", "-of", "json", path)
	testenv.NoError(t, json.Unmarshal(testenv.Must(probe.Output()), &p))
	return p
}

// readerFor chooses a reader by a file's extension.
func readerFor(name string, r io.Reader, options ...video.SourceOption) pipeline.Source {
	switch extension := filepath.Ext(name)[1:]; extension {
	case "ts", "m2ts":
		return video.ReadTS(r, options...)
	case "mjpeg":
		return video.ReadMJPEG(r, options...)
	default:
		return video.ReadAnnexB(r, video.Codec(extension), options...)
	}
}

// checkAgainstFFprobe reads a file, from a pipe too, and compares its format, key frames and times with ffprobe's.
func checkAgainstFFprobe(t *testing.T, path string) {
	t.Helper()
	data, probed := testenv.Must(os.ReadFile(path)), probeStream(t, path)
	want := probed.Streams[0]
	var positions []int
	for i, f := range probed.Frames {
		if strings.HasSuffix(path, ".mjpeg") {
			f.Position, probed.Frames[i].Position = i, i
		}
		positions = append(positions, f.Position)
	}
	slices.Sort(positions) // into decoding order
	for _, input := range []io.Reader{bytes.NewReader(data), bytes.NewBuffer(data)} {
		got, err := pipelinetest.Run(t.Context(), readerFor(path, input))
		if err != nil || len(got.Frames) != len(positions) || len(got.Dropped) > 0 || len(got.Formats) != 1 {
			t.Fatalf("%d frames of %d, %d formats, dropped %v: %v", len(got.Frames), len(positions), len(got.Formats), got.Dropped, err)
		}
		c := testenv.Must(video.CompressedOf(got.Format))
		pixels := strings.TrimSuffix(fmt.Sprintf("yuv%sp%dle", c.Chroma, c.Depth), "8le")
		if c.Chroma == "mono" {
			pixels = "yuv420p" // ffmpeg gives grey H.264 as 4:2:0
		}
		if c.Width != want.Width || c.Height != want.Height || pixels != strings.Replace(want.Pixels, "yuvj", "yuv", 1) ||
			c.Range != map[string]video.Range{"tv": video.Limited, "pc": video.Full}[want.Range] ||
			c.Matrix != map[string]video.Matrix{"bt709": video.BT709, "bt470bg": video.BT601, "smpte170m": video.BT601, "bt2020nc": video.BT2020}[want.Matrix] ||
			c.Chroma == "420" && string(c.Siting) != want.Siting ||
			want.Aspect != "" && fmt.Sprintf("%d:%d", c.Aspect.Num, c.Aspect.Den) != want.Aspect {
			t.Errorf("the format is %#v, but ffprobe says %+v", c, want)
		}
		if _, pipe := input.(*bytes.Buffer); pipe && c.Codec == video.MJPEG {
			continue // timed on arrival
		}
		if rate := fmt.Sprintf("%d/%d", c.Rate.Num, c.Rate.Den); rate != want.Rate {
			t.Fatalf("the rate is %s, but ffprobe says %s", rate, want.Rate)
		}
		for shown, probedFrame := range probed.Frames {
			i := slices.Index(positions, probedFrame.Position)
			f, due := got.Frames[i], time.Duration(shown*c.Rate.Den)*time.Second/time.Duration(c.Rate.Num)
			at := f.Captured.Sub(got.Frames[0].Captured)
			if (at-due).Abs() > 20*time.Microsecond || f.Sequence != uint64(i) || f.Flags != pipeline.Flags(probedFrame.Key)*pipeline.KeyFrame {
				t.Fatalf("frame %d is number %d at %v with flags %b, but ffprobe shows it at %v with key_frame=%d", i, f.Sequence, at, f.Flags, due, probedFrame.Key)
			}
		}
	}
}

func TestReadersAgreeWithFFprobeOnTheSamples(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"test-25fps.h264", "test-25fps.h265", "cars_320x240.mjpeg"} {
		t.Run(name, func(t *testing.T) { checkAgainstFFprobe(t, testenv.Sample(t, "compressed/"+name)) })
	}
}

func TestReadersAgreeWithFFprobeOnWhatEncodersMake(t *testing.T) {
	t.Parallel()
	const x264, x265 = "-c:v libx264 -x264-params keyint=12:scenecut=0:", "-c:v libx265 -x265-params log-level=none:pools=none:keyint=12:scenecut=0:"
	clips := map[string]string{
		"pyramid.h264":    x264 + "keyint=100:bframes=5:b-adapt=0:b-pyramid=normal:weightp=2:chromaloc=1 -colorspace bt709 -color_range pc -vf setsar=40/33",
		"open-gop.h264":   x264 + "open-gop=1:bframes=3:b-adapt=0 -colorspace smpte170m -vf setsar=7/5",
		"slices.h264":     x264 + "slices=60 -s 32x960 -pix_fmt yuv422p10",
		"interlaced.h264": x264 + "bff=1 -s 66x52",
		"grey.h264":       x264 + "bframes=0 -pix_fmt gray",
		"open-gop.h265":   x265 + "bframes=3:b-adapt=0:temporal-layers=1:scaling-list=default:chromaloc=2 -colorspace bt2020nc -pix_fmt yuv420p10",
		"radl.h265":       x265 + "open-gop=0:min-keyint=12:radl=2:bframes=3:b-adapt=0:log2-max-poc-lsb=4 -pix_fmt yuv444p -vf setsar=7/5",
		"422.mjpeg":       "-pix_fmt yuvj422p -r 25",
		"audio.ts":        x264 + "bframes=2 -c:a mp2 -map 1 -map 0",
		"wraps.ts":        x265 + "bframes=2 -output_ts_offset 95441.8", // 2³³ ticks are 95,443.7 s, and ffmpeg adds 1.4 s
		"lengths.m2ts":    x264 + "bframes=2 -omit_video_pes_length 0 -muxrate 2M",
	}
	dir := t.TempDir()
	args := strings.Fields("-v error -f lavfi -i testsrc2=size=66x50:rate=30000/1001:d=1.3 -f lavfi -i sine=d=1.3")
	for name, options := range clips {
		args = append(append(args, strings.Fields("-threads 1 -pix_fmt yuv420p "+options)...), filepath.Join(dir, name))
	}
	if out, err := exec.Command(testenv.Tool(t, "ffmpeg"), args...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for name := range clips {
		t.Run(name, func(t *testing.T) { checkAgainstFFprobe(t, filepath.Join(dir, name)) })
	}
}

func TestCompressedReadersLoop(t *testing.T) {
	t.Parallel()
	clip := cliptest.H264{Width: 32, Height: 18, Rate: 30}
	var photo bytes.Buffer
	testenv.NoError(t, jpeg.Encode(&photo, image.NewGray(image.Rect(0, 0, 8, 8)), nil))
	for name, data := range map[string]func(*testing.T) []byte{
		"clip.h264":  func(*testing.T) []byte { return clip.AnnexB(3) },
		"clip.mjpeg": func(*testing.T) []byte { return bytes.Repeat(photo.Bytes(), 3) },
		"clip.ts": func(t *testing.T) []byte {
			encode := "-v error -f lavfi -i testsrc2=32x18:rate=50 -frames:v 3 -c:v libx264 -bf 0 -f mpegts -"
			return testenv.Must(exec.Command(testenv.Tool(t, "ffmpeg"), strings.Fields(encode)...).Output())
		},
	} {
		t.Run(name, func(t *testing.T) {
			options := []video.SourceOption{video.Loop(), video.Frames(8), video.FrameRate(pipeline.Rate{Num: 50, Den: 1})}
			data := data(t)
			got, err := pipelinetest.Run(t.Context(), readerFor(name, bytes.NewReader(data), options...))
			if err != nil || len(got.Frames) != 8 || len(got.Formats) != 1 || got.Format.Rate.Num != 50 || len(got.Dropped) > 0 {
				t.Fatalf("%d frames of %v, dropped %v: %v", len(got.Frames), got.Formats, got.Dropped, err)
			}
			for i, f := range got.Frames {
				if f.Sequence != uint64(i) || f.Captured.UnixMilli() != int64(20*i) || f.Flags&pipeline.Discontinuity != 0 || !bytes.Equal(f.Data, got.Frames[i%3].Data) {
					t.Errorf("frame %d is number %d at %v, with flags %b", i, f.Sequence, f.Captured, f.Flags)
				}
			}
			if _, err := pipelinetest.Run(t.Context(), readerFor(name, bytes.NewBuffer(data), options...)); !errors.Is(err, stagekit.ErrCannotLoop) {
				t.Errorf("looping a pipe gives %v", err)
			}
		})
	}
}

// A camera's pipe must not wait for more data than it takes to know that a picture has ended.
func TestReadAnnexBSendsAPipesPicturesAtOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		clip := cliptest.H264{Width: 32, Height: 18}
		r, w := io.Pipe()
		var got pipelinetest.Recording
		done := make(chan error)
		go func() { done <- pipelinetest.Into(t.Context(), video.ReadAnnexB(r, video.H264), &got) }()
		start := time.Now()
		testenv.Must(w.Write(append(clip.AnnexB(2), cliptest.Join(clip.Frame(2)...)[:6]...)))
		if synctest.Wait(); len(got.Frames) != 2 || !got.Frames[0].Captured.Equal(start) {
			t.Errorf("%d frames have been sent", len(got.Frames))
		}
		testenv.NoError(t, cmp.Or(w.Close(), <-done))
	})
}
