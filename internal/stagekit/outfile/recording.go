package outfile

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/penstock-go/penstock/internal/host/interrupt"
)

const recordingRole = "the output"

// A recording is an output that grows with each frame.
type recording struct {
	*os.File
	replaces string // the file whose place it takes at the first frame, if any
	unused   bool   // the Set made it, and it holds no frame yet
}

// Create opens a recording until [Set.Close]. "-" is standard output. The context ends the wait for a FIFO's reader.
//
// A file that exists stays as it is until [Set.Commit]: the recording begins beside it.
func (s *Set) Create(ctx context.Context, path string) (*os.File, error) {
	if path == "-" {
		return os.Stdout, s.Stdout(recordingRole + " -")
	}
	f, err := s.claimRecording(path)
	if err != nil {
		return nil, err
	}
	r := &recording{unused: f.info == nil || f.info.Mode().IsRegular()}
	switch {
	case !r.unused:
		r.File, err = interrupt.Open(ctx, path, os.O_WRONLY)
	case f.info == nil:
		r.File, err = os.OpenFile(f.path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	default:
		if r.replaces, err = filepath.EvalSymlinks(path); err == nil {
			r.File, err = createBeside(r.replaces)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("create the output: %w", err)
	}
	s.recordings = append(s.recordings, r)
	return r.File, nil
}

func (s *Set) claimRecording(path string) (file, error) {
	f, err := s.claim(recordingRole, path)
	switch {
	case err != nil || f.info != nil && isStream(f.info):
		return f, err
	case f.info != nil && !s.Overwrite:
		return f, errExists(path)
	}
	return f, f.checkWritable()
}

func errExists(path string) error { return refuse("%s exists: add --overwrite to replace it", path) }

// Reserve claims the files of a sink that makes them itself, at its first frame.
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

// CheckReserved is called before the first frame is written. It refuses a file that another process has made
// while this one waited for its stream.
func (s *Set) CheckReserved() error {
	for _, path := range s.reserved {
		if _, err := os.Stat(path); err == nil && !s.Overwrite {
			return errExists(path)
		}
	}
	return nil
}

// Commit is called once the first frame has been written. It puts each recording in its place.
func (s *Set) Commit() error {
	for _, r := range s.recordings {
		if r.unused && !r.hasItsName() {
			return fmt.Errorf("%s was replaced or removed while this consumer waited for its stream: give it an output of its own", r.Name())
		}
		if r.replaces != "" {
			if err := os.Rename(r.Name(), r.replaces); err != nil {
				return fmt.Errorf("replace the output: %w", err)
			}
		}
		r.replaces, r.unused = "", false
	}
	return nil
}

// KeepNew keeps the new recordings of a stream that ended in good order with no frame. They replace nothing.
func (s *Set) KeepNew() {
	for _, r := range s.recordings {
		r.unused = r.unused && r.replaces != ""
	}
}

// Close closes the recordings, and removes those that hold no frame.
func (s *Set) Close() (err error) {
	for _, r := range s.recordings {
		if r.unused && r.hasItsName() {
			err = errors.Join(err, os.Remove(r.Name()))
		}
		err = errors.Join(err, r.Close())
	}
	return err
}

// hasItsName reports whether the recording's name still leads to it. While this process waited for its stream,
// another may have put a recording of its own there.
func (r *recording) hasItsName() bool {
	open, err := r.Stat()
	named, _ := os.Lstat(r.Name()) // if it is gone, it is not the same
	return err == nil && os.SameFile(open, named)
}
