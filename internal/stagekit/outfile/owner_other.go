//go:build !unix

package outfile

import (
	"io/fs"
	"os"
)

func copyOwner(*os.File, fs.FileInfo) bool { return true }
