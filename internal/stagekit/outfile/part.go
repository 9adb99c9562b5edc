package outfile

import (
	"errors"
	"fmt"
	"os"
)

// A PartFolder is the folder NAME.part, which holds the files of an archive until they are packed into NAME.
// The zero PartFolder means that there is no archive, and its methods do nothing.
type PartFolder string

// PartFolderOf returns an archive's folder, without creating it. It is an error if the folder exists.
func PartFolderOf(archive string) (PartFolder, error) {
	folder := archive + ".part"
	if _, err := os.Lstat(folder); err == nil {
		return "", fmt.Errorf("%s exists: if a killed recording left it, move it away", folder)
	}
	return PartFolder(folder), nil
}

// Create creates the folder. It fails if another process has done so first.
func (p PartFolder) Create() error {
	if p == "" {
		return nil
	}
	return os.Mkdir(string(p), 0o777)
}

// Remove removes the given files, and then the folder if it is empty.
func (p PartFolder) Remove(files ...string) (err error) {
	if p == "" {
		return nil
	}
	for _, name := range append(files, string(p)) {
		err = errors.Join(err, os.Remove(name))
	}
	return err
}
