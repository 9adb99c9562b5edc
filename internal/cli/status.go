package cli

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/stages"
)

// A console is standard error. On a terminal it keeps a live line below the log.
type console struct {
	*slog.Logger
	terminal bool

	mu   sync.Mutex
	live string
}

func newConsole(level slog.Level) *console {
	c := &console{terminal: term.IsTerminal(int(os.Stderr.Fd())) && os.Getenv("TERM") != "dumb"}
	c.Logger = slog.New(slog.NewTextHandler(c, &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if c.terminal && a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
	return c
}

const eraseLine = "\r\x1b[K"

// Write puts whole lines above the live one.
func (c *console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.live == "" {
		return os.Stderr.Write(p)
	}
	_, err := fmt.Fprintf(os.Stderr, "%s%s%s", eraseLine, p, c.live)
	return len(p), err
}

// show replaces the live line, if there is a terminal for one. An empty line removes it.
func (c *console) show(line string) {
	if !c.terminal {
		return
	}
	if width, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && width > 1 {
		runes := []rune(line)
		line = string(runes[:min(len(runes), width-1)])
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.live = line
	fmt.Fprint(os.Stderr, eraseLine, line)
}

// A progress is what the status shows of either end.
type progress struct {
	frames, bytes uint64
	detail        string
}

// watch shows the status until stop is called: twice a second on a terminal, else every five seconds.
func (c *console) watch(look func() progress) (stop func()) {
	every := 5 * time.Second
	if c.terminal {
		every = time.Second / 2
	}
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		ticker := time.NewTicker(every)
		defer ticker.Stop()
		defer c.show("")
		var before progress
		for then := time.Now(); ; {
			select {
			case now := <-ticker.C:
				p := look()
				line := fmt.Sprintf("%s, %s, %s", countFrames(p.frames), rates(p.frames-before.frames, p.bytes-before.bytes, now.Sub(then).Seconds()), p.detail)
				if c.show(line); !c.terminal && p.frames > before.frames {
					c.Info(line)
				}
				before, then = p, now
			case <-done:
				return
			}
		}
	})
	return func() { close(done); wg.Wait() }
}

func rates(frames, bytes uint64, seconds float64) string {
	return fmt.Sprintf("%.0f frames/s, %s/s", float64(frames)/seconds, decimalBytes(float64(bytes)/seconds))
}

// decimalBytes counts in powers of ten, as links are rated.
func decimalBytes(n float64) string {
	unit := 0
	for ; n >= 999.5 && unit < 5; unit++ {
		n /= 1000
	}
	return fmt.Sprintf("%.3g %s", n, []string{"B", "kB", "MB", "GB", "TB", "PB"}[unit])
}

// micros writes a time that is given in microseconds.
func micros(us float64) string { return status.FormatTime(us) }

// describeTotals gives a run's frames, bytes and rate. The time runs from the first frame to the
// last, so it is that of one frame fewer.
func describeTotals(frames, bytes uint64, seconds float64) string {
	text := fmt.Sprintf("%s, %s", countFrames(frames), decimalBytes(float64(bytes)))
	if frames > 1 && seconds >= 0.01 {
		text += fmt.Sprintf(" in %.2f s (%s)", seconds, rates(frames-1, bytes-bytes/frames, seconds))
	}
	return text
}

func describeDrops(dropped map[string]uint64) string {
	if len(dropped) == 0 {
		return "none dropped"
	}
	var causes []string
	for _, cause := range slices.Sorted(maps.Keys(dropped)) {
		causes = append(causes, fmt.Sprintf("%d %s", dropped[cause], cause))
	}
	return "dropped " + strings.Join(causes, " and ")
}

func describeLatency(l stages.Latency) string {
	text := fmt.Sprintf("p50 %s, p99 %s, max %s", micros(l.P50), micros(l.P99), micros(l.Max))
	if l.Uncorrected {
		text += " (uncorrected: it includes the offset between the two hosts' clocks)"
	} else if l.ClockError != nil && *l.ClockError > 0 {
		text += ", each ± " + micros(*l.ClockError) + " for the two hosts' clocks"
	}
	return text
}

func countFrames(n uint64) string {
	if n == 1 {
		return "1 frame"
	}
	return fmt.Sprintf("%d frames", n)
}
