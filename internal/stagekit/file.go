package stagekit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// KeepAllFor marks a sink as a recorder, unless it writes to a pipe, socket or terminal, whose reader wants fresh frames.
func KeepAllFor(env *pipeline.Env, w io.Writer) {
	switch w := w.(type) {
	case net.Conn, *io.PipeWriter:
		return
	case *os.File:
		if info, err := w.Stat(); err == nil && info.Mode()&(os.ModeNamedPipe|os.ModeSocket|os.ModeCharDevice) != 0 {
			return
		}
	}
	env.KeepAll()
}

// WriteWhole writes all the parts. If a write to a file fails, it removes the bytes that it has written.
func WriteWhole(w io.Writer, parts ...[]byte) error {
	written := 0
	for _, part := range parts {
		if len(part) == 0 {
			continue
		}
		n, err := w.Write(part)
		written += n
		if err != nil {
			return truncateLast(w, written, err)
		}
	}
	return nil
}

// truncateLast removes the last n bytes of a file, after a write that failed with err.
func truncateLast(w io.Writer, n int, err error) error {
	file, ok := w.(interface {
		io.Seeker
		Truncate(int64) error
	})
	if !ok || n == 0 {
		return err
	}
	if length, e := file.Seek(int64(-n), io.SeekCurrent); e == nil { // a pipe cannot seek
		if e := file.Truncate(length); e != nil {
			return errors.Join(err, fmt.Errorf("the output ends in part of a frame: %w", e))
		}
	}
	return err
}

// OnTick calls f for each tick, on another goroutine, until the stage closes. An error from f fails the stage.
func OnTick(env *pipeline.Env, ticks <-chan time.Time, f func(context.Context) error) {
	env.Go(func(ctx context.Context) (err error) {
		for ; err == nil; err = f(ctx) {
			select {
			case <-ctx.Done():
				return nil
			case <-ticks:
			}
		}
		return err
	})
}

// EverySecond is [OnTick] with a tick once a second.
func EverySecond(env *pipeline.Env, f func() error) {
	OnTick(env, time.Tick(time.Second), func(context.Context) error { return f() })
}

// ErrNeedsAnotherFile is wrapped by a sink that refuses a new format because of the frames that it has already written.
// Its file is then whole, and nothing more will be written to it.
var ErrNeedsAnotherFile = errors.New("write the rest to another file")

// OnFinalClose calls f when the stage closes, unless it is to be reopened for a new format. It also runs after a failure.
func OnFinalClose(env *pipeline.Env, f func() error) {
	reopening := false
	env.OnEnd(func(_ context.Context, end pipeline.End) error {
		reopening = end.Reopening
		return nil
	})
	env.Defer(func() error {
		if reopening {
			return nil
		}
		return f()
	})
}
