//go:build !unix

package interrupt

import (
	"context"
	"io"
)

// Reader returns r unchanged: on this system a blocked read cannot be cancelled.
func Reader(_ context.Context, r io.Reader) io.Reader { return r }
