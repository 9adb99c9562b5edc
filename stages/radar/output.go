package radar

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

func checkOnHost(in pipeline.Input) error {
	if in.Memory.OnDevice() {
		return in.Mismatch("host memory (put stages.ToHost before it)")
	}
	return nil
}

// replaceFile writes a file beside the named one and renames it, so that a reader, or a kill, finds either the
// old file or the whole new one.
func replaceFile(name string, write func(io.Writer) error) error {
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

// writeWhole writes all of data or, where w is a file, none of it.
func writeWhole(w io.Writer, data []byte) error {
	n, err := w.Write(data)
	file, ok := w.(interface {
		io.Seeker
		Truncate(int64) error
	})
	if err != nil && n > 0 && ok {
		if whole, e := file.Seek(int64(-n), io.SeekCurrent); e == nil { // a pipe cannot
			return errors.Join(err, file.Truncate(whole))
		}
	}
	return err
}

func everySecond(ctx context.Context, f func() error) error {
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
