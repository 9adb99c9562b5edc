package stagekit

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

// ReplaceFile writes a file beside the named one and renames it, so that a reader, or a kill, finds either the
// old file or the whole new one.
func ReplaceFile(name string, write func(io.Writer) error) error {
	if target, err := filepath.EvalSymlinks(name); err == nil {
		name = target
	}
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", name)
	}
	temporary := filepath.Join(filepath.Dir(name), fmt.Sprintf(".%s.%d", filepath.Base(name), os.Getpid()))
	os.Remove(temporary) // a killed process may have had the same number
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	buffered := bufio.NewWriterSize(file, 64<<10)
	if err = write(buffered); err == nil {
		err = buffered.Flush()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(temporary, name)
	}
	if err != nil {
		os.Remove(temporary)
		return fmt.Errorf("write %s: %w", name, err)
	}
	return nil
}

// WriteWhole writes all the parts or, where w is a file, none of them.
func WriteWhole(w io.Writer, parts ...[]byte) error {
	written := 0
	for _, part := range parts {
		if len(part) == 0 {
			continue
		}
		n, err := w.Write(part)
		if written += n; err != nil {
			return takeBack(w, written, err)
		}
	}
	return nil
}

// takeBack cuts the last n bytes off a file, after a write that failed with err.
func takeBack(w io.Writer, n int, err error) error {
	file, ok := w.(interface {
		io.Seeker
		Truncate(int64) error
	})
	if !ok || n == 0 {
		return err
	}
	if whole, e := file.Seek(int64(-n), io.SeekCurrent); e == nil { // a pipe cannot
		if e := file.Truncate(whole); e != nil {
			return errors.Join(err, fmt.Errorf("the output ends in part of a frame: %w", e))
		}
	}
	return err
}

// EverySecond calls f until it fails, or ctx ends.
func EverySecond(ctx context.Context, f func() error) error {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-tick.C:
			if err := f(); err != nil {
				return err
			}
		}
	}
}
