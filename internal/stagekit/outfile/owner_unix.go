//go:build unix

package outfile

import (
	"io/fs"
	"os"
	"syscall"
)

// copyOwner gives a file the owner and group of another, as far as this user may. It reports whether the group is the same.
func copyOwner(to *os.File, from fs.FileInfo) bool {
	owner := from.Sys().(*syscall.Stat_t)
	return to.Chown(int(owner.Uid), int(owner.Gid)) == nil || to.Chown(-1, int(owner.Gid)) == nil
}
