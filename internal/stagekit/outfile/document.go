package outfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/penstock-go/penstock/internal/host/interrupt"
)

// A Kind is a sort of document, such as a report.
type Kind struct {
	Name string // "a report"
	// Matches reports whether a file's contents are of this kind.
	Matches func(contents []byte) bool
}

// maxDocument is the most that is read to tell a file's kind. No document is as large.
const maxDocument = 16 << 20

// A Document is an output that is written whole, at the end of a run. It replaces only an earlier one of its kind.
type Document struct {
	file
	kind     Kind
	standard *os.File // standard output or error, if the path leads to it
}

// Document checks that the document can be written, but leaves the file alone. "-" is standard output. For an
// empty path it returns nil.
func (s *Set) Document(flag, path string, kind Kind) (*Document, error) {
	if path == "" {
		return nil, nil
	}
	if path == "-" {
		return &Document{file: file{role: flag + " -"}, standard: os.Stdout}, s.Stdout(flag + " -")
	}
	f, err := s.claim(flag, path)
	if err != nil {
		return nil, err
	}
	d := &Document{file: f, kind: kind}
	// To open /dev/stderr again would empty the log that it is redirected to.
	for _, standard := range []*os.File{os.Stdout, os.Stderr} {
		if info, err := standard.Stat(); err == nil && os.SameFile(info, f.info) {
			d.standard = standard
			return d, nil
		}
	}
	if err := d.checkKind(); err != nil || f.info != nil && !f.info.Mode().IsRegular() {
		return d, err
	}
	return d, f.checkWritable()
}

func (d *Document) checkKind() error {
	info, err := os.Stat(d.path)
	if err != nil || isStream(info) || info.Mode().IsRegular() && info.Size() == 0 {
		return nil
	}
	existing, err := os.Open(d.path)
	if err != nil {
		return fmt.Errorf("%s: %w", d.role, err)
	}
	defer existing.Close()
	contents, err := io.ReadAll(io.LimitReader(existing, maxDocument))
	if err != nil {
		return fmt.Errorf("%s: %w", d.role, err)
	}
	if !d.kind.Matches(contents) {
		return refuse("%s exists, and is not %s: choose another name, or delete it", d.role, d.kind.Name)
	}
	return nil
}

// isStream reports whether writing to a file replaces nothing, as with a pipe or a terminal but not a disk.
func isStream(info fs.FileInfo) bool {
	return info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket|fs.ModeCharDevice) != 0
}

// Write writes the document. The context ends the wait for a FIFO's reader.
//
// It writes in place, as the file may be all that a container has mounted. It checks the kind again, as another
// process may have made the file during the run.
func (d *Document) Write(ctx context.Context, contents []byte) (err error) {
	out := d.standard
	if out == nil {
		if err := d.checkKind(); err != nil {
			return err
		}
		if out, err = interrupt.Open(ctx, d.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC); err != nil {
			return fmt.Errorf("write %s: %w", d.role, err)
		}
		defer func() { err = errors.Join(err, out.Close()) }()
	}
	if _, err := out.Write(contents); err != nil {
		return fmt.Errorf("write %s: %w", d.role, err)
	}
	return nil
}
