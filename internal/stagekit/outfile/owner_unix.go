//go:build unix

package outfile

import (
	"io/fs"
	"os"
	"syscall"
)

// copyOwner copies a file's owner and group, as far as this user is allowed to. It reports whether the group was
// copied.
func copyOwner(to *os.File, from fs.FileInfo) bool {
	owner := from.Sys().(*syscall.Stat_t)
	return to.Chown(int(owner.Uid), int(owner.Gid)) == nil || to.Chown(-1, int(owner.Gid)) == nil
}
