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

// A Kind is a type of document, such as a report.
type Kind struct {
	Name string // "a report"
	// Matches reports whether a file's contents are of this kind.
	Matches func(contents []byte) bool
}

// maxDocument is how much of an existing file is read to find its kind. Every real document is smaller.
const maxDocument = 16 << 20

// A Document is an output that is written once, at the end of a run. It only replaces a file of the same Kind.
type Document struct {
	file
	kind     Kind
	standard *os.File // standard output or standard error, if the path refers to one
}

// Document registers a document and checks that it can be written, without touching the file. "-" is standard output.
// For an empty path it returns nil.
func (s *Set) Document(flag, path string, kind Kind) (*Document, error) {
	if path == "" {
		return nil, nil
	}
	if path == "-" {
		return &Document{file: file{label: flag + " -"}, standard: os.Stdout}, s.Stdout(flag + " -")
	}
	f, err := s.claim(flag, path)
	if err != nil {
		return nil, err
	}
	d := &Document{file: f, kind: kind}
	// Opening /dev/stderr again would truncate a log file that it is redirected to, so use the open file.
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
		return fmt.Errorf("%s: %w", d.label, err)
	}
	defer existing.Close()
	contents, err := io.ReadAll(io.LimitReader(existing, maxDocument))
	if err != nil {
		return fmt.Errorf("%s: %w", d.label, err)
	}
	if !d.kind.Matches(contents) {
		return refuse("%s exists, and is not %s: choose another name, or delete it", d.label, d.kind.Name)
	}
	return nil
}

// isStream reports whether a file is a pipe, socket or character device, where writing overwrites nothing.
func isStream(info fs.FileInfo) bool {
	return info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket|fs.ModeCharDevice) != 0
}

// Write writes the document. Cancelling ctx ends the wait for a FIFO's reader.
//
// It writes in place, without a rename, because a container may have only this file mounted. It checks the file's kind
// again, because another process may have created the file during the run.
func (d *Document) Write(ctx context.Context, contents []byte) (err error) {
	out := d.standard
	if out == nil {
		if err := d.checkKind(); err != nil {
			return err
		}
		if out, err = interrupt.Open(ctx, d.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC); err != nil {
			return fmt.Errorf("write %s: %w", d.label, err)
		}
		defer func() { err = errors.Join(err, out.Close()) }()
	}
	if _, err := out.Write(contents); err != nil {
		return fmt.Errorf("write %s: %w", d.label, err)
	}
	return nil
}
