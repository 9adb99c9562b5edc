//go:build unix

package interrupt

import (
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Reader returns a reader that fails with ctx's error once ctx ends. A blocked read is cancelled only
// if r is an *os.File. For any other reader, ctx is checked between reads.
func Reader(ctx context.Context, r io.Reader) io.Reader {
	if f, ok := r.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode()&(os.ModeNamedPipe|os.ModeSocket|os.ModeCharDevice) != 0 {
			return &reader{ctx, r, f}
		}
	}
	return &reader{ctx, r, nil}
}

type reader struct {
	ctx  context.Context
	r    io.Reader
	file *os.File // r, if it is a file on which a read can block
}

// Read polls until the file is readable. It does not make the file non-blocking, because a shell or
// another process may share the file's flags.
func (r *reader) Read(p []byte) (int, error) {
	for r.file != nil && r.ctx.Err() == nil {
		raw, err := r.file.SyscallConn()
		if err != nil {
			return 0, err
		}
		ready := 0
		poll := func(fd uintptr) { ready, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 200) }
		if err := raw.Control(poll); err != nil {
			return 0, err
		}
		if ready > 0 || err != nil && !errors.Is(err, unix.EINTR) {
			break // the read reports any error
		}
	}
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.r.Read(p)
}
