package outfile

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Replace writes a file atomically, by renaming a temporary one. A reader, or a user after a crash, finds either the
// old file or the whole new one.
func Replace(name string, write func(io.Writer) error) error {
	switch info, err := os.Stat(name); {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("write %s: %w", name, err)
	case err == nil && !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", name)
	}
	name = followLinks(name)
	file, err := createTempFor(name)
	if err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	buffered := bufio.NewWriterSize(file, 64<<10)
	if err = write(buffered); err == nil {
		err = buffered.Flush()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), name)
	}
	if err != nil {
		os.Remove(file.Name())
		return fmt.Errorf("write %s: %w", name, err)
	}
	return nil
}

// Append opens a file that [Replace] wrote, to add to it. The file may have inherited a read-only mode from the one
// that it replaced, so Append first gives its owner write permission.
func Append(name string) (*os.File, error) {
	if info, err := os.Stat(name); err == nil && info.Mode()&0o200 == 0 {
		_ = os.Chmod(name, info.Mode().Perm()|0o200) // if this fails, so does OpenFile
	}
	return os.OpenFile(name, os.O_WRONLY|os.O_APPEND, 0)
}

// createTempFor creates a hidden file that will replace the named one. Its permissions are no wider than that file's.
func createTempFor(name string) (*os.File, error) {
	temporary := folderOf(name) + ".penstock-" + rand.Text()
	const flags = os.O_RDWR | os.O_CREATE | os.O_EXCL
	info, err := os.Stat(name)
	if err != nil {
		return os.OpenFile(temporary, flags, 0o666)
	}
	file, err := os.OpenFile(temporary, flags, 0o600)
	if err != nil {
		return nil, err
	}
	mode := info.Mode().Perm()
	if !copyOwner(file, info) {
		mode &^= 0o070
	}
	_ = file.Chmod(mode) // some file systems have no modes
	return file, nil
}

// Secret returns the contents of a file. If the file does not exist, it is created with fresh, readable by this user
// only.
func Secret(path string, fresh []byte) ([]byte, error) {
	if stored, err := os.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
		return stored, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".penstock-")
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(fresh)
	// If two processes start together, the first link wins, and both read its value.
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Link(file.Name(), path)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return os.ReadFile(path)
}
