//go:build unix

// Package interrupt lets a context end a read that is blocked on a pipe or a terminal.
package interrupt

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Reader returns r, made to fail with ctx's error once ctx ends, even in the middle of waiting.
// Only an *os.File can be woken; any other reader is checked between reads.
func Reader(ctx context.Context, r io.Reader) io.Reader {
	return &reader{ctx, r, blocking(r)}
}

// blocking returns v if it is a file that can keep its reader waiting, or nil.
func blocking(v any) *os.File {
	if f, ok := v.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode()&(os.ModeNamedPipe|os.ModeSocket|os.ModeCharDevice) != 0 {
			return f
		}
	}
	return nil
}

// await returns when the file is ready. The file's own flags are left alone, as a shell or another
// process may share them.
func await(ctx context.Context, f *os.File) error {
	for f != nil && ctx.Err() == nil {
		raw, err := f.SyscallConn()
		if err != nil {
			return err
		}
		ready := 0
		if e := raw.Control(func(fd uintptr) {
			ready, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 200)
		}); e != nil {
			return e
		}
		if ready > 0 || err != nil && !errors.Is(err, unix.EINTR) {
			break // the read itself reports any trouble
		}
	}
	return ctx.Err()
}

type reader struct {
	ctx  context.Context
	r    io.Reader
	file *os.File
}

func (r *reader) Read(p []byte) (int, error) {
	if err := await(r.ctx, r.file); err != nil {
		return 0, err
	}
	return r.r.Read(p)
}
