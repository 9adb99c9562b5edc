package mp4_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/penstock-go/penstock/internal/codec"
	"github.com/penstock-go/penstock/internal/codec/mp4"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages/video"
)

// checkFile compares a file's pictures with those wanted, and its times with the frames' capture times, if it is given any.
// It uses the newer FFmpeg, and any others.
func checkFile(t *testing.T, file []byte, pictures []string, frames []pipelinetest.Frame, others ...ffmpeg) (packets []packet) {
	t.Helper()
	for _, ffmpeg := range append(others, newerFFmpeg(t)) {
		wantSame(t, string(ffmpeg)+"'s pictures", ffmpeg.pictures(t, "", file), pictures)
		packets = ffmpeg.packets(t, file)
		for i, p := range packets {
			if p.decoded > p.shown || i > 0 && p.decoded <= packets[i-1].decoded {
				t.Fatalf("%s: packet %d is out of order: %v", ffmpeg, i, packets)
			}
		}
		for i, f := range frames {
			if want := f.Captured.Sub(frames[0].Captured); len(packets) != len(frames) || !near(packets[i].shown, want) || packets[i].key != (f.Flags&pipeline.KeyFrame != 0) {
				t.Fatalf("%s: packet %d of %d should be shown at %v: %v", ffmpeg, i, len(frames), want, packets)
			}
		}
	}
	return packets
}

func TestRecordingsPlay(t *testing.T) {
	t.Parallel()
	const colours = " -colorspace bt2020nc -color_primaries bt2020 -color_trc arib-std-b67 -color_range pc -vf setsar=4/3"
	for name, c := range map[string]struct{ options, stream, colr string }{
		"H.264": {x264 + colours, "avc1,96,64,4:3,pc,bt2020nc,25/1", "nclx\x00\x09\x00\x12\x00\x09\x80"},
		"H.265": {x265 + " -pix_fmt yuv420p10le -colorspace bt709 -color_range tv -r 24000/1001", "hvc1,96,64,1:1,tv,bt709,24000/1001", "nclx\x00\x02\x00\x02\x00\x01\x00"},
		"MJPEG": {mjpeg, "mp4v,96,64,1:1,pc,bt470bg,25/1", "nclx\x00\x02\x00\x02\x00\x06\x80"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			original := encode(t, c.options+" -f mp4")
			clip := read(t, original)
			file, r := write(t, clip.part())
			checkFile(t, file, systemFFmpeg(t).pictures(t, "", original), clip.Frames, systemFFmpeg(t))
			const entries = "-show_entries stream=codec_tag_string,width,height,sample_aspect_ratio,color_range,color_space,r_frame_rate -of csv=p=0"
			if got := systemFFmpeg(t).probe(t, entries, file); !strings.HasPrefix(got, c.stream) || !bytes.Contains(file, []byte("colr"+c.colr)) || r.log.Len() > 0 {
				t.Errorf("ffprobe says %s, and the log is %q", got, r.log.String())
			}
			for kind, n := range map[string]int{"avcC": 8, "hvcC": 13} { // the profile and level
				if at := bytes.Index(original, []byte(kind)); at >= 0 && !bytes.Contains(file, original[at:at+4+n]) {
					t.Errorf("the %s box does not begin as ffmpeg's", kind)
				}
			}
			back := read(t, file)
			if again, _ := write(t, back.part()); !back.Format.Equal(clip.Format) || !bytes.Equal(again, file) || !slices.EqualFunc(back.Payloads(), clip.Payloads(), bytes.Equal) {
				t.Errorf("it was read back as %v, not %v", back.Format.Attrs, clip.Format.Attrs)
			}
		})
	}
}

// A program's own format may state only the codec and size. A recording of a camera has jitter and stalls, too.
func TestAFormatThatStatesLittle(t *testing.T) {
	t.Parallel()
	clip := read(t, encode(t, x264+" -f mp4"))
	p := clip.part()
	p.format = testenv.Must(video.Compressed{Codec: video.H264, Width: 96, Height: 64}.Format(20000))
	for i, f := range p.frames {
		at := 4*f.Captured.Sub(epoch) + time.Duration(i%3)*time.Millisecond + time.Duration(i/24)*time.Minute
		p.frames[i].Captured = time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC).Add(at)
	}
	file, _ := write(t, p)
	checkFile(t, file, clip.pictures(t), p.frames)
	if rate := read(t, file).Format.Rate; math.Abs(float64(rate.Num)/float64(rate.Den)-6.25) > 0.01 {
		t.Errorf("it is read back at the rate %v, not 6.25", rate)
	}
	if got := systemFFmpeg(t).probe(t, "-show_entries format_tags=creation_time -of csv=p=0", file); !strings.HasPrefix(got, "2027-01-02T03:04:05") {
		t.Errorf("it was created at %s", got)
	}
}

func TestParametersChangeMidStream(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][2]string{"H.264": {x264Plain, x264 + " -s 64x48"}, "H.265": {x265, x265 + " -s 128x72"}, "MJPEG": {mjpeg, mjpeg + " -s 64x48"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			clips := [2]*result{read(t, encode(t, options[0]+" -f mp4")), read(t, encode(t, options[1]+" -f mp4"))}
			sums := [2][]string{clips[0].pictures(t), clips[1].pictures(t)}
			var parts []part
			var pictures []string
			var frames []pipelinetest.Frame
			for i, n := range []int{36, 36, 1, 1, 1, 1, 1, 36} {
				p := part{clips[i%2].Format, clips[i%2].Frames[:n]}
				if i > 0 {
					p = parts[i-1].then(p)
				}
				parts, pictures, frames = append(parts, p), append(pictures, sums[i%2][:n]...), append(frames, p.frames...)
			}
			file, _ := write(t, parts...)
			checkFile(t, file, pictures, frames, systemFFmpeg(t))
			if back := read(t, file); len(back.Formats) != len(parts) {
				t.Errorf("it was read back in %d formats", len(back.Formats))
			}
		})
	}
}

func TestLargerSlotsChangeNothing(t *testing.T) {
	t.Parallel()
	clip := read(t, encode(t, x264+" -f mp4"))
	var parts []part
	for frames := range slices.Chunk(clip.Frames, 5) {
		parts = append(parts, part{testenv.Must(clip.described().Format(20000 * (len(parts) + 1))), frames})
	}
	whole, _ := write(t, clip.part())
	if file, _ := write(t, parts...); !bytes.Equal(file, whole) {
		t.Errorf("the file has %d bytes, not the same %d", len(file), len(whole))
	}
}

// The H.265 has short picture order counts, which the loss makes wrap.
func TestRecordingResumesAfterALoss(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]string{"H.264": x264, "H.264 with open GOPs": x264 + ":open-gop=1:keyint=10", "H.265": x265 + ":log2-max-poc-lsb=6 -vf loop=1:36"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			clip := read(t, encode(t, options+" -f mp4"))
			sums := clip.pictures(t)
			lossy := clip.part()
			if lossy.frames = slices.Delete(lossy.frames, 5, 16); name == "H.265" {
				lossy.frames = slices.Delete(lossy.frames, 5, 35)
			}
			key := slices.IndexFunc(lossy.frames[5:], func(f pipelinetest.Frame) bool { return f.Flags&pipeline.KeyFrame != 0 }) + 5
			var kept []pipelinetest.Frame
			shown := make([]string, len(sums))
			for i, f := range lossy.frames {
				if i < 5 || i >= key && !f.Captured.Before(lossy.frames[key].Captured) {
					n := f.Captured.Sub(epoch) / (40 * time.Millisecond)
					kept, shown[n] = append(kept, f), sums[n]
				}
			}
			file, r := write(t, lossy)
			shown = slices.DeleteFunc(shown, func(sum string) bool { return sum == "" })
			if back := read(t, file); len(back.Frames) != len(kept) {
				t.Fatalf("read back %d frames of %d", len(back.Frames), len(kept))
			} else if strings.Contains(options, "open-gop") { // H.264 cannot mark the splice, so ffmpeg must start after it
				wantSame(t, "pictures", systemFFmpeg(t).pictures(t, "-v fatal -ss 0.8", file), shown[5:])
			} else {
				checkFile(t, file, shown, kept)
			}
			if len(kept)+int(r.Dropped[pipeline.AwaitingKeyFrame]) != len(lossy.frames) {
				t.Errorf("kept %d of %d, and dropped %v", len(kept), len(lossy.frames), r.Dropped)
			}
		})
	}
}

func TestStepsOfTheClock(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		options string
		reorder int
		at      int
		step    time.Duration
		last    time.Duration // when the last picture is shown. With no step, that is 1.4 s
	}{
		"back":                      {x264Plain, 0, 7, -time.Hour, 1400 * time.Millisecond},
		"back, with reorder unsaid": {x264Plain, 16, 20, -100 * time.Millisecond, 1400 * time.Millisecond},
		"back, before B-frames":     {x264, 2, 5, -3 * time.Second, 1920 * time.Millisecond},
		"ahead by decades":          {x264Plain, 0, 7, 56 * 365 * 24 * time.Hour, 1400 * time.Millisecond},
		"a pause":                   {x264, 2, 12, 50 * time.Minute, 50*time.Minute + 1400*time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			clip := read(t, encode(t, c.options+" -f mp4"))
			p, described := clip.part(), clip.described()
			described.Reorder = c.reorder
			p.format = testenv.Must(described.Format(p.format.Size))
			for i := c.at; i < len(p.frames); i++ {
				p.frames[i].Captured = p.frames[i].Captured.Add(c.step)
			}
			file, r := write(t, p)
			packets, last := checkFile(t, file, clip.pictures(t), nil), time.Duration(0)
			for i, a := range packets {
				for j, b := range packets {
					if a.shown < b.shown != clip.Frames[i].Captured.Before(clip.Frames[j].Captured) {
						t.Fatalf("pictures %d and %d have changed places: %v", i, j, packets)
					}
				}
				last = max(last, a.shown)
			}
			if !near(last, c.last) || strings.Contains(r.log.String(), "stepped") == (name == "a pause") {
				t.Errorf("the last picture is shown at %v, and the log is %q", last, r.log.String())
			}
		})
	}
}

func TestABurstIsNoStepOfTheClock(t *testing.T) {
	t.Parallel()
	clip := read(t, encode(t, x264Plain+" -f mp4"))
	p := clip.part()
	for i := 5; i < 30; i++ {
		p.frames[i].Captured = p.frames[4].Captured.Add(time.Duration(i) * time.Microsecond)
	}
	file, r := write(t, p)
	packets := checkFile(t, file, clip.pictures(t), nil)
	if last := packets[len(packets)-1].shown; !near(last, 1400*time.Millisecond) || strings.Contains(r.log.String(), "stepped") {
		t.Errorf("the last picture is shown at %v, and the log is %q", last, r.log.String())
	}
}

// Whatever the capture times, every frame is kept, in a file whose times are valid.
func TestAnyCaptureTimesGiveAValidFile(t *testing.T) {
	t.Parallel()
	testenv.Seed(t)
	clip := read(t, encode(t, x264+" -f mp4"))
	rapid.Check(t, func(t *rapid.T) {
		var file []byte
		w := mp4.NewWriter(func(b []byte) error { file = append(file, b...); return nil })
		params, at := testenv.Must(codec.ParamsOf(clip.Format)), epoch
		for _, f := range clip.Frames {
			key := f.Flags&pipeline.KeyFrame != 0
			if key {
				params.Reorder = rapid.SampledFrom([]int{0, 2, 16}).Draw(t, "reorder")
				params.Rate = rapid.SampledFrom([]pipeline.Rate{{}, {Num: 25, Den: 1}, {Num: 1<<31 - 1, Den: 1}, {Num: 7, Den: 1<<31 - 1}}).Draw(t, "rate")
			}
			unit := rapid.SampledFrom([]time.Duration{1, 11 * time.Microsecond, 40 * time.Millisecond, 19 * time.Minute, 1 << 61}).Draw(t, "unit")
			at = at.Add(unit * time.Duration(rapid.IntRange(-2, 3).Draw(t, "steps")))
			err := w.SetParams(params)
			outcome, writeErr := w.Write(mp4.Frame{Data: f.Data, Captured: at, Key: key, Resumes: key && rapid.Bool().Draw(t, "resumes")})
			if err := errors.Join(err, writeErr, w.Flush()); err != nil || outcome == mp4.Skipped {
				t.Fatal(outcome, err)
			}
		}
		last := int64(-1)
		for _, moof := range bytes.Split(file, []byte("tfdt"))[1:] { // each has one sample
			decoded, duration, delay := int64(be.Uint64(moof[4:])), int32(be.Uint32(moof[36:])), int32(be.Uint32(moof[44:]))
			if decoded <= last || decoded-last >= 1<<31 || duration <= 0 || delay < 0 {
				t.Fatalf("decoded at %d after %d, with duration %d and delay %d", decoded, last, duration, delay)
			}
			last = decoded
		}
	})
}

type lockedBuffer struct {
	sync.Mutex
	data []byte
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	b.data = append(b.data, p...)
	return len(p), nil
}

func TestEveryFrameIsWrittenWithinASecond(t *testing.T) {
	t.Parallel()
	clip := read(t, encode(t, x264Plain+" -g 3000 -f mp4"))
	for _, interval := range []time.Duration{40 * time.Millisecond, 700 * time.Millisecond, time.Minute} { // the capture times stay 40 ms apart
		var file lockedBuffer
		synctest.Test(t, func(t *testing.T) {
			var checks sync.WaitGroup
			r := runPipeline(t, pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				defer checks.Wait() // so the camera stalls after its last frame
				for i, f := range clip.Frames {
					format := testenv.Must(clip.described().Format(20000 + i/2)) // the sink reopens all the time
					if err := (part{format, clip.Frames[i : i+1]}).send(ctx, env); err != nil {
						return err
					}
					checks.Go(func() {
						time.Sleep(min(time.Second, time.Duration(i)*time.Second+1)) // the first replaces an old file, so it cannot wait
						file.Lock()
						defer file.Unlock()
						if !bytes.Contains(file.data, f.Data[len(f.Data)-16:]) {
							t.Errorf("at intervals of %v, frame %d is late", interval, i)
						}
					})
					time.Sleep(interval)
				}
				return nil
			}), video.WriteMP4(&file))
			testenv.NoError(t, r.err)
		})
		checkFile(t, file.data, clip.pictures(t), clip.Frames)
	}
}

func TestWhatAFileCannotHold(t *testing.T) {
	t.Parallel()
	first, other := read(t, encode(t, x264+" -f mp4")).part(), read(t, encode(t, mjpeg+" -f mp4")).part()
	pictures := part{testenv.Must(testenv.Must(video.ParseLayout("2x2:mono")).Format()), []pipelinetest.Frame{{Data: make([]byte, 4)}}}
	for want, next := range map[string]part{"after 36 frames the video changed from h264 to mjpeg": first.then(other), "does not encode": pictures} {
		var file bytes.Buffer
		wantError(t, runPipeline(t, sourceOf(first, next), video.WriteMP4(&file)).err, want)
		if n := len(read(t, file.Bytes()).Frames); n != 36 {
			t.Errorf("%s: the file has %d frames", want, n)
		}
	}
}

func TestAFullDiskLeavesWholeFragments(t *testing.T) {
	t.Parallel()
	clip := read(t, encode(t, x264+" -f mp4")).part()
	whole, _ := write(t, clip)
	path := filepath.Join(t.TempDir(), "out.mp4")
	synctest.Test(t, func(t *testing.T) {
		disk := &testenv.SmallDisk{File: testenv.Must(os.Create(path)), Room: len(whole) / 2}
		defer disk.Close()
		err := runPipeline(t, sourceOf(clip), video.WriteMP4(disk)).err
		if wantError(t, err, "after 12 whole frames"); !errors.Is(err, syscall.ENOSPC) {
			t.Error(err)
		}
	})
	if n := len(read(t, testenv.Must(os.ReadFile(path))).Frames); n != 12 {
		t.Errorf("the file has %d frames", n)
	}
}

// It is not parallel, because it counts allocations.
func TestNoAllocationForEachFrame(t *testing.T) {
	if testenv.Race {
		t.Skip("the race detector allocates")
	}
	file := encode(t, x264+" -f mp4")
	clip, w := read(t, file), mp4.NewWriter(func([]byte) error { return nil })
	testenv.NoError(t, w.SetParams(testenv.Must(codec.ParamsOf(clip.Format))))
	origin := epoch
	writing := testing.AllocsPerRun(10, func() {
		for _, f := range clip.Frames {
			testenv.Must(w.Write(mp4.Frame{Data: f.Data, Captured: origin.Add(f.Captured.Sub(epoch)), Key: f.Flags != 0}))
		}
		origin = origin.Add(1440 * time.Millisecond)
	})
	input := bytes.NewReader(file)
	r := testenv.Must(mp4.NewReader(input, input, nil))
	reading := testing.AllocsPerRun(10, func() {
		for _, err := range r.Pictures() {
			testenv.NoError(t, err)
		}
	})
	if max(writing, reading) >= 36 {
		t.Errorf("36 frames took %v allocations to write, and %v to read", writing, reading)
	}
}
