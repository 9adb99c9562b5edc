package outfile

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/penstock-go/penstock/internal/host/interrupt"
)

const recordingLabel = "the output"

// A recording is an output that grows with each frame.
type recording struct {
	*os.File
	replaces string // the existing file that Commit renames this one over, if any
	empty    bool   // the Set created the file, and it holds no frame yet
}

// Create opens a recording, which [Set.Close] closes. "-" is standard output. Cancelling ctx ends the wait for a FIFO's
// reader. An existing file is left unchanged until [Set.Commit]: the recording starts in a temporary file next to it.
func (s *Set) Create(ctx context.Context, path string) (*os.File, error) {
	if path == "-" {
		return os.Stdout, s.Stdout(recordingLabel + " -")
	}
	f, err := s.claimRecording(path)
	if err != nil {
		return nil, err
	}
	r := &recording{empty: f.info == nil || f.info.Mode().IsRegular()}
	switch {
	case !r.empty:
		r.File, err = interrupt.Open(ctx, path, os.O_WRONLY)
	case f.info == nil:
		r.File, err = os.OpenFile(f.path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	default:
		if r.replaces, err = filepath.EvalSymlinks(path); err == nil {
			r.File, err = createTempFor(r.replaces)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("create the output: %w", err)
	}
	s.recordings = append(s.recordings, r)
	return r.File, nil
}

func (s *Set) claimRecording(path string) (file, error) {
	f, err := s.claim(recordingLabel, path)
	switch {
	case err != nil || f.info != nil && isStream(f.info):
		return f, err
	case f.info != nil && !s.Overwrite:
		return f, errExists(path)
	}
	return f, f.checkWritable()
}

func errExists(path string) error { return refuse("%s exists: add --overwrite to replace it", path) }

// Reserve registers the outputs of a sink that creates its own files, when its first frame arrives.
func (s *Set) Reserve(paths ...string) error {
	for _, path := range paths {
		f, err := s.claimRecording(path)
		if err != nil {
			return err
		}
		if f.info != nil && !f.info.Mode().IsRegular() {
			return refuse("%s must be a regular file", path)
		}
		s.reserved = append(s.reserved, path)
	}
	return nil
}

// CheckReserved fails if another process has created a reserved file since Reserve. Call it before the first frame.
func (s *Set) CheckReserved() error {
	for _, path := range s.reserved {
		if _, err := os.Stat(path); err == nil && !s.Overwrite {
			return errExists(path)
		}
	}
	return nil
}

// Commit moves each recording to its final name. Call it once the first frame has been written.
func (s *Set) Commit() error {
	for _, r := range s.recordings {
		if r.empty && !r.stillAtPath() {
			return fmt.Errorf("%s was replaced or removed while this consumer waited for its stream: give it an output of its own", r.Name())
		}
		if r.replaces != "" {
			if err := os.Rename(r.Name(), r.replaces); err != nil {
				return fmt.Errorf("replace the output: %w", err)
			}
		}
		r.replaces, r.empty = "", false
	}
	return nil
}

// KeepNew keeps new recordings from being removed as empty, after a stream ended normally with no frames.
func (s *Set) KeepNew() {
	for _, r := range s.recordings {
		r.empty = r.empty && r.replaces != ""
	}
}

// Close closes the recordings, and removes those that hold no frame.
func (s *Set) Close() (err error) {
	for _, r := range s.recordings {
		if r.empty && r.stillAtPath() {
			err = errors.Join(err, os.Remove(r.Name()))
		}
		err = errors.Join(err, r.Close())
	}
	return err
}

// stillAtPath reports whether the recording's name still refers to the open file. Another process may have replaced it
// while this one waited for its stream.
func (r *recording) stillAtPath() bool {
	open, err := r.Stat()
	named, _ := os.Lstat(r.Name()) // SameFile is false for a file that is gone
	return err == nil && os.SameFile(open, named)
}
