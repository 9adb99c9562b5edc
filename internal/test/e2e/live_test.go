package e2e

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A camera's frame is larger than a pipe's buffer, so a write of one returns only if it is being read.
const (
	cameraHeader = "YUV4MPEG2 W512 H512 F30:1 Ip A1:1 Cmono\n"
	cameraBytes  = 512 * 512
)

// writeCameraFrame writes a Y4M frame that repeats its number.
func writeCameraFrame(w io.Writer, n int) error {
	_, err := w.Write(append([]byte("FRAME\n"), bytes.Repeat(binary.LittleEndian.AppendUint32(nil, uint32(n)), cameraBytes/4)...))
	return err
}

func newPipe(t *testing.T) (r, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	testenv.NoError(t, err)
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}

// pipedProducer starts a producer of standard input, and returns the pipe to it, after the header.
func pipedProducer(t *testing.T, url string, flags ...string) (*proctest.Process, *os.File) {
	t.Helper()
	in, camera := newPipe(t)
	p := proctest.Producer(t, url, append([]string{"s", "-", "--slots", "4"}, flags...)...)
	p.Cmd.Stdin = in
	p.Start()
	in.Close()
	testenv.Must(camera.WriteString(cameraHeader))
	return p, camera
}

func TestLivePipeIsNeverThrottled(t *testing.T) {
	t.Parallel()
	const frames = 200
	url, out := proctest.NATS(t), filepath.Join(t.TempDir(), "out.raw")
	p, camera := pipedProducer(t, url, "--live", "--wait", "1", "--grace", "1m")
	c := proctest.Consumer(t, url, "s", out, "--policy", "lossless", "--slots", "2").Start()
	for n := range frames {
		testenv.NoError(t, writeCameraFrame(camera, n))
		if n == 0 {
			proctest.Eventually(t, "the first frame", func() bool {
				info, err := os.Stat(out)
				return err == nil && info.Size() > 0
			})
			c.Signal(syscall.SIGSTOP)
		}
	}
	c.Signal(syscall.SIGCONT)
	camera.Close()
	c.Wait()
	overruns, recording := int(p.Exits(0).ProducerReport().Dropped["source_overrun"]), readAll(t, out)
	if kept := len(recording) / cameraBytes; overruns == 0 || kept+overruns != frames {
		t.Errorf("of %d frames, %d were kept and %d overran", frames, kept, overruns)
	}
	for last := -1; len(recording) > 0; recording = recording[cameraBytes:] {
		n := int(binary.LittleEndian.Uint32(recording))
		if n <= last || !bytes.Equal(recording[:cameraBytes-4], recording[4:cameraBytes]) {
			t.Fatalf("frame %d, after %d, is out of order or damaged", n, last)
		}
		last = n
	}
}

func TestLivePipeWaitsForNoConsumer(t *testing.T) {
	t.Parallel()
	p, camera := pipedProducer(t, proctest.NATS(t), "--live")
	for n := range 20 {
		testenv.NoError(t, writeCameraFrame(camera, n))
	}
	camera.Close()
	if d := p.Exits(0).ProducerReport().Dropped; d["no_consumer"]+d["source_overrun"] != 20 {
		t.Errorf("of 20 frames, it dropped %v", d)
	}
}

func TestLiveFileGoesAtItsStatedRate(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	// The second frame is due after 1,000 s, so a paced producer is still there to be interrupted.
	clip := writeTemp(t, "in.y4m", "YUV4MPEG2 W2 H2 F1:1000 Cmono\nFRAME\nabcdFRAME\nefgh")
	p := proctest.Producer(t, url, "s", clip, "--live", "--wait", "1").Start()
	if r := proctest.Consumer(t, url, "s", "--frames", "1").Start().Exits(0).Report(); r.Policy != "drop" {
		t.Errorf("the default policy is %s", r.Policy)
	}
	p.Signal(os.Interrupt)
	if r := p.Exits(0).ProducerReport(); r.Frames != 1 {
		t.Errorf("it sent %d frames", r.Frames)
	}
}

func TestThrottledPipeIsWarnedOfOnce(t *testing.T) {
	t.Parallel()
	url := proctest.NATS(t)
	p, camera := pipedProducer(t, url)
	player, screen := newPipe(t)
	c := proctest.Consumer(t, url, "s", "-", "--slots", "2")
	c.Cmd.Stdout = screen
	c.Start()
	screen.Close()
	go func() {
		defer camera.Close()
		for n := 0; n < 40 && writeCameraFrame(camera, n) == nil; n++ {
		}
	}()
	p.AwaitLog("--live")
	testenv.Must(io.Copy(io.Discard, player))
	if log := p.Exits(0).Log(); strings.Count(log, "--live") != 1 || c.Exits(0).Report().Frames != 40 {
		t.Errorf("the consumer got %d of 40 frames, and the producer says:\n%s", c.Report().Frames, log)
	}
}
