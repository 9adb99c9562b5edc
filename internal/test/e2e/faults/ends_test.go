//go:build linux

package faults

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages"
)

// The tests feed producers Y4M, and check every byte of the Y4M that consumers write.
const (
	width     = 1024
	small     = 4 * width
	large     = 256 * width
	frameLine = "FRAME\n"
	// window is how many frames a source may be ahead of the consumers that it keeps pace with.
	window      = 4
	exitMissing = 4
)

var noise = func() []byte {
	b := make([]byte, 2*large)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it cannot fail
	return b
}()

func y4mHeader(size int) string {
	return fmt.Sprintf("YUV4MPEG2 W%d H%d F25:1 Cmono\n", width, size/width)
}

// appendFrame appends frame n: its number, and then a stretch of noise that differs from its neighbours'.
func appendFrame(b []byte, n uint64, size int) []byte {
	return append(binary.LittleEndian.AppendUint64(b, n), noise[n*7919%large:][:size-8]...)
}

// A source is a producer that reads its frames from the test.
type source struct {
	*proctest.Process
	r    *rig
	in   *os.File
	sent atomic.Uint64
	stop func()

	writing sync.Mutex
	size    int
	header  string // for the next frame, if the format has changed
}

func (r *rig) source(size int, args ...string) *source {
	r.Helper()
	return r.feed(r.newProducer("-", args...), size)
}

func (r *rig) feed(p *proctest.Process, size int) *source {
	r.Helper()
	out, in, err := os.Pipe()
	testenv.NoError(r, err)
	defer out.Close()
	p.Cmd.Stdin = out
	s := &source{Process: p, r: r, in: in, size: size, stop: func() {}}
	r.Cleanup(func() { in.Close(); s.stop() }) // after the process has been killed
	p.Start()
	_, err = in.WriteString(y4mHeader(size))
	testenv.NoError(r, err)
	return s
}

func (s *source) write() error {
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err := s.in.Write(appendFrame([]byte(s.header+frameLine), s.sent.Load(), s.size))
	if s.header = ""; err == nil {
		s.sent.Add(1)
	}
	return err
}

// send writes n frames.
func (s *source) send(n int) {
	s.r.Helper()
	testenv.NoError(s.r, s.in.SetWriteDeadline(time.Now().Add(proctest.Patience)))
	for range n {
		testenv.NoError(s.r, s.write())
	}
	testenv.NoError(s.r, s.in.SetWriteDeadline(time.Time{}))
}

// change gives the next frames a new format, with some more rows. With none it has only a new tag, so it
// fits the ring, and a Y4M output can take it.
func (s *source) change(rows int) {
	s.writing.Lock()
	defer s.writing.Unlock()
	s.size += rows * width
	s.header = fmt.Sprintf("%s XFROM=%d\n", strings.TrimSpace(y4mHeader(s.size)), s.sent.Load())
}

// flow sends frames in the background, at a modest rate and never far ahead of the given consumers.
// So those have no excuse to drop one, however busy the machine is.
func (s *source) flow(pace ...*sink) {
	s.stop()
	done := make(chan struct{})
	var wg sync.WaitGroup
	s.stop = sync.OnceFunc(func() { close(done); wg.Wait() })
	wg.Go(func() {
		for tick := time.Tick(either(onVerbs, 100*time.Millisecond, 25*time.Millisecond)); ; {
			select {
			case <-done:
				return
			case <-tick:
			}
			behind := func(c *sink) bool { return c.next()+window <= s.sent.Load() }
			if !slices.ContainsFunc(pace, behind) && s.write() != nil {
				return
			}
		}
	})
}

// closeInput may be called again.
func (s *source) closeInput() {
	_ = s.in.SetWriteDeadline(time.Now().Add(proctest.Patience)) // it fails only if the input is closed
	s.stop()
	s.in.Close()
}

// end closes the input, and returns the producer's report.
func (s *source) end() stages.ProducerReport {
	s.r.Helper()
	return s.endWith(0)
}

// endShort is end for a producer that has lost frames with a lossless consumer.
func (s *source) endShort() stages.ProducerReport {
	s.r.Helper()
	return s.endWith(exitMissing)
}

func (s *source) endWith(code int) stages.ProducerReport {
	s.r.Helper()
	s.closeInput()
	report := s.Exits(code).ProducerReport()
	if report.Frames != s.sent.Load() {
		s.r.Errorf("the producer was given %d frames, and counts %d", s.sent.Load(), report.Frames)
	}
	return report
}

// A sink is a consumer that writes its frames to the test.
type sink struct {
	*proctest.Process
	r       *rig
	reading sync.Mutex // held to make the consumer slow
	done    chan struct{}
	err     error // set before done
	lacks   bool  // frames that it should have kept, and so must exit 4

	mu     sync.Mutex
	frames []uint64
}

// sink starts a consumer, and waits until it has joined.
func (r *rig) sink(args ...string) *sink {
	r.Helper()
	c := r.tap(r.newConsumer(append(args, "-")...))
	c.AwaitLog("msg=joined")
	return c
}

func (r *rig) tap(p *proctest.Process) *sink {
	r.Helper()
	out, in, err := os.Pipe()
	testenv.NoError(r, err)
	defer in.Close()
	p.Cmd.Stdout = in
	c := &sink{Process: p.Start(), r: r, done: make(chan struct{})}
	go func() {
		defer close(c.done)
		defer out.Close()
		c.err = readFrames(out, c.take)
	}()
	return c
}

func (c *sink) take(n uint64) error {
	c.reading.Lock()
	defer c.reading.Unlock()
	if next := c.next(); n < next {
		return fmt.Errorf("frame %d came after frame %d", n, next-1)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.frames = append(c.frames, n)
	return nil
}

var errHalfFrame = errors.New("the output ends within a frame")

// readFrames checks every byte of a consumer's output, and passes on each frame's number.
func readFrames(from io.Reader, each func(n uint64) error) error {
	in := bufio.NewReader(from)
	var got, want []byte
	for size := 0; ; {
		line, err := in.ReadString('\n')
		if err != nil {
			return either(line == "", nil, errHalfFrame)
		}
		if line != frameLine {
			var height int
			if _, err := fmt.Sscanf(line, "YUV4MPEG2 W1024 H%d F25:1 Cmono", &height); err != nil {
				return fmt.Errorf("the header is %.80q", line)
			}
			size = height * width
			continue
		}
		got = slices.Grow(got[:0], size)[:size]
		if _, err := io.ReadFull(in, got); err != nil || size == 0 {
			return errHalfFrame
		}
		n := binary.LittleEndian.Uint64(got)
		if want = appendFrame(want[:0], n, size); !bytes.Equal(got, want) {
			return fmt.Errorf("frame %d is corrupt", n)
		}
		if err := each(n); err != nil {
			return err
		}
	}
}

// next returns the number after that of the newest frame.
func (c *sink) next() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.frames) == 0 {
		return 0
	}
	return c.frames[len(c.frames)-1] + 1
}

func (c *sink) count() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.frames)
}

func (c *sink) await(what string, condition func() bool) {
	c.r.Helper()
	c.r.eventually(what, func() bool {
		select {
		case <-c.done:
			if !condition() {
				c.r.Fatalf("%s ended while waiting for %s (its output: %v)", nameOf(c.Process), what, c.err)
			}
		default:
		}
		return condition()
	})
}

// more waits for n more frames.
func (c *sink) more(n int) {
	c.r.Helper()
	n += c.count()
	c.await("more frames", func() bool { return c.count() >= n })
}

// catchUp waits for a frame that has yet to be sent.
func (c *sink) catchUp(s *source) {
	c.r.Helper()
	n := s.sent.Load()
	c.await("a new frame", func() bool { return c.next() > n })
}

// output waits for the consumer's end, and returns its frames. Only one that was killed may have
// written half of one.
func (c *sink) output() []uint64 {
	c.r.Helper()
	killed := c.Wait() < 0
	if <-c.done; c.err != nil && (!killed || !errors.Is(c.err, errHalfFrame)) {
		c.r.Fatalf("%s: %v", nameOf(c.Process), c.err)
	}
	return c.frames
}

// reconcile checks that a consumer has ended well, and that its output, its report and its producer's agree.
func (c *sink) reconcile(sent stages.ProducerReport) stages.ConsumerReport {
	c.r.Helper()
	own, account := c.Exits(either(c.lacks, exitMissing, 0)).Report(), c.r.accountOf(sent, c.Process)
	if n := uint64(len(c.output())); own.Frames != n || own.Offered != account.Offered || account.Frames != n || !maps.Equal(own.Dropped, account.Dropped) ||
		account.State != "ended" || account.Unconfirmed != 0 {
		c.r.Errorf("%s wrote %d frames, and reports\n%+v\nbut its producer reports\n%+v", nameOf(c.Process), n, own, account)
	}
	return own
}

// addsUp is reconcile for a consumer that was there from the first frame.
func (c *sink) addsUp(sent stages.ProducerReport) stages.ConsumerReport {
	c.r.Helper()
	own := c.reconcile(sent)
	if accounted(own) != sent.Frames {
		c.r.Errorf("%s was offered %d frames, and accounts for %d: %+v", nameOf(c.Process), sent.Frames, accounted(own), own)
	}
	return own
}

// hasAll checks that a consumer's output is identical to the producer's input.
func (c *sink) hasAll(sent stages.ProducerReport) stages.ConsumerReport {
	c.r.Helper()
	own := c.addsUp(sent)
	if own.Frames != sent.Frames || c.next() != sent.Frames {
		c.r.Errorf("%s has %d of %d frames, and dropped %v", nameOf(c.Process), own.Frames, sent.Frames, own.Dropped)
	}
	return own
}
