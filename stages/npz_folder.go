package stages

import (
	"archive/zip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/pipeline"
)

// maxNPZArrays bounds the open files of a stream whose layout keeps changing.
const maxNPZArrays = 1024

// An npzFolder holds the arrays of a .npz file while they grow. A zip archive cannot do that itself: only its last
// member can grow, and it is unreadable until its directory is written.
type npzFolder struct {
	path    string // of the archive
	part    outfile.PartFolder
	created bool
	members []npzMember
}

type npzMember struct {
	*npyFile
	name string // in the archive
	file *os.File
}

// check changes nothing on disk.
func (z *npzFolder) check() (err error) {
	if _, err := os.Stat(filepath.Dir(z.path)); err != nil {
		return fmt.Errorf("write %s: %w", z.path, err)
	}
	z.part, err = outfile.PartFolderOf(z.path)
	return err
}

// create adds an empty array, with the given shape after its first axis.
func (z *npzFolder) create(name string, element pipeline.Type, shape []int) (*npyFile, error) {
	if len(z.members) == maxNPZArrays {
		return nil, fmt.Errorf("the stream's changes of layout need over %d arrays: write the rest to another file", maxNPZArrays)
	}
	if !z.created {
		if err := z.part.Create(); err != nil {
			return nil, err
		}
		z.created = true
	}
	path := string(z.part) + "/" + name + ".npy"
	folder, _ := filepath.Split(path)
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	array := &npyFile{w: file}
	array.setEntry(element, shape)
	if err := array.writeHeader(); err != nil {
		return nil, errors.Join(err, file.Close(), os.Remove(path))
	}
	z.members = append(z.members, npzMember{array, name + ".npy", file})
	return array, nil
}

func (z *npzFolder) keep() {
	for _, m := range z.members {
		m.keep()
	}
}

// undo takes every array back to the last whole frame, after err.
func (z *npzFolder) undo(err error) error {
	for _, m := range z.members {
		err = errors.Join(err, m.undo())
	}
	return err
}

// pack writes the archive, and only then removes the folder.
func (z *npzFolder) pack() error {
	err := outfile.Replace(z.path, func(w io.Writer) error {
		archive, buffer := zip.NewWriter(w), make([]byte, 1<<20)
		for _, m := range z.members {
			member, err := archive.CreateHeader(&zip.FileHeader{Name: m.name, Method: zip.Store, Modified: time.Now()})
			if err == nil {
				_, err = io.CopyBuffer(member, io.NewSectionReader(m.file, 0, npyHeaderBytes+m.end), buffer)
			}
			if err != nil {
				return err
			}
		}
		return archive.Close()
	})
	if err != nil {
		return errors.Join(err, z.close())
	}
	return z.remove()
}

func (z *npzFolder) remove() error {
	if !z.created {
		return nil
	}
	return errors.Join(z.close(), os.RemoveAll(string(z.part)))
}

func (z *npzFolder) close() (err error) {
	for _, m := range z.members {
		err = errors.Join(err, m.file.Close())
	}
	return err
}
