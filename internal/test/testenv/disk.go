package testenv

import (
	"os"
	"syscall"
)

// A SmallDisk is a file with room for only so many bytes.
type SmallDisk struct {
	*os.File
	Room int
}

func (d *SmallDisk) Write(p []byte) (int, error) {
	n, err := d.File.Write(p[:min(len(p), d.Room)])
	if d.Room -= n; n < len(p) {
		err = syscall.ENOSPC
	}
	return n, err
}
