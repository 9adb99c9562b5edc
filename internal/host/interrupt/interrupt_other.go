//go:build !unix

// Package interrupt lets a context end a read that is blocked on a pipe or a terminal.
package interrupt

import (
	"context"
	"io"
)

// Reader returns r: here a blocked read cannot be woken.
func Reader(_ context.Context, r io.Reader) io.Reader { return r }
