// Package outfile creates every file that a command writes, so that none of them destroys another.
//
// A command tells a [Set] of its inputs, and asks it for its outputs, before it does any work. The Set refuses an
// output that is an input or another output, by any name or link.
package outfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// A Refusal is an error in the files that a command was told to write.
type Refusal struct{ error }

func refuse(format string, args ...any) error { return Refusal{fmt.Errorf(format, args...)} }

// A Set holds the files of one command. It is not safe for concurrent use.
type Set struct {
	// Overwrite lets a recording replace a file that exists.
	Overwrite bool

	files      []file
	recordings []*recording
	reserved   []string
}

// A file is one that the command reads or writes. It may not exist yet.
type file struct {
	role   string      // as the user named it: "--report x.json"
	path   string      // with no symbolic link at its end, unless the file exists
	info   fs.FileInfo // nil if it does not exist
	folder fs.FileInfo // nil for a standard stream
}

func (f file) is(g file) bool {
	if f.info != nil && g.info != nil {
		return os.SameFile(f.info, g.info) && f.info.Mode()&fs.ModeCharDevice == 0 // a terminal or /dev/null can be shared
	}
	return os.SameFile(f.folder, g.folder) && filepath.Base(f.path) == filepath.Base(g.path)
}

// Input notes a file that the command reads. "-" is standard input. Call it before asking for outputs.
func (s *Set) Input(role, path string) {
	info, err := os.Stat(path)
	if path == "-" {
		info, err = os.Stdin.Stat()
	}
	// Whoever opens the file reports the error. A socket may well be both standard input and standard output.
	if err == nil && info.Mode()&fs.ModeSocket == 0 {
		s.files = append(s.files, file{role: role + " " + path, info: info})
	}
}

// Stdout notes that the command writes to standard output.
func (s *Set) Stdout(role string) error {
	info, err := os.Stdout.Stat()
	if err != nil {
		return fmt.Errorf("%s: %w", role, err)
	}
	return s.add(file{role: role, info: info})
}

func (s *Set) add(f file) error {
	for _, other := range s.files {
		if f.is(other) {
			return refuse("%s and %s are the same file: give each its own", other.role, f.role)
		}
	}
	s.files = append(s.files, f)
	return nil
}

// claim adds an output.
func (s *Set) claim(role, path string) (f file, err error) {
	f = file{role: role + " " + path, path: path}
	f.info, err = os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		f.path, err = followLinks(path), nil
	}
	if err != nil {
		return f, fmt.Errorf("%s: %w", role, err)
	}
	if f.info != nil && f.info.IsDir() {
		return f, refuse("%s is a folder: name a file in it", f.role)
	}
	if f.folder, err = os.Stat(folderOf(f.path)); err != nil {
		return f, refuse("%s: there is no folder %s", f.role, filepath.Dir(f.path))
	}
	return f, s.add(f)
}

// followLinks returns the name that creating a file at path would make. The links are known to end.
func followLinks(path string) string {
	for {
		target, err := os.Readlink(path)
		if err != nil {
			return path
		}
		if !filepath.IsAbs(target) {
			target = folderOf(path) + target
		}
		path = target
	}
}

// folderOf is filepath.Dir with a final slash, and without the cleaning that would change what "link/.." means.
func folderOf(path string) string {
	if folder, _ := filepath.Split(path); folder != "" {
		return folder
	}
	return "./"
}

// checkWritable finds out, before any work is done, whether a regular file can be written. It changes nothing.
func (f file) checkWritable() error {
	var probe *os.File
	var err error
	if f.info != nil {
		probe, err = os.OpenFile(f.path, os.O_WRONLY, 0)
	} else if probe, err = os.CreateTemp(folderOf(f.path), ".penstock"); err == nil {
		defer os.Remove(probe.Name())
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot create %s: %w", f.role, cause.Err)
	}
	return errors.Join(err, probe.Close())
}
