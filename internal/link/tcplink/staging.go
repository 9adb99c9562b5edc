package tcplink

import (
	"fmt"
	"io"
	"slices"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// allocStaging creates a GPU stream, and n pinned buffers of the given size. They last until conn is closed. Closing waits for
// the stream, so no copy outlives the buffers. Connections share no buffers, because a frozen peer keeps those that it has.
func allocStaging(conn *sock.Conn, o link.Options, device *gpu.Device, n, size int) (*gpu.Stream, []gpu.Span, error) {
	buffer, err := o.Alloc(device.Pinned(), n*size)
	if err != nil {
		return nil, nil, fmt.Errorf("create a staging buffer for %v: %w", device, err)
	}
	conn.Defer(func() { _ = buffer.Free() })
	stream, err := device.SharedStream()
	if err != nil {
		return nil, nil, err
	}
	conn.Defer(func() { _ = stream.Close() }) // a GPU fault has already been reported as a broken connection
	spans := make([]gpu.Span, n)
	for i := range spans {
		spans[i] = buffer.Span().Slice(i*size, (i+1)*size)
	}
	return stream, spans, nil
}

// bounceBytes is enough to make a system call's cost small, and stays in a core's own cache.
const bounceBytes = 128 << 10

// A stagingReader fills staging buffers from one socket. Those are not in the CPU's cache, and only a GPU will read them.
// So it can be faster to read into a small bounce buffer and call copyUncached, although that is one more copy.
type stagingReader struct {
	socket io.Reader
	chunk  int // the bytes to bounce at a time, or 0 to read straight into the staging buffer
	bounce []byte
}

func newStagingReader(socket io.Reader) *stagingReader {
	r := &stagingReader{socket: socket}
	if _, encrypted := socket.(*tlsSocket); encrypted {
		r.chunk = recordBytes
	} else if bouncePays {
		r.chunk = bounceBytes
	}
	return r
}

func (r *stagingReader) fill(staging []byte) error {
	if r.chunk == 0 || len(staging) < minDirectRead {
		_, err := io.ReadFull(r.socket, staging)
		return err
	}
	for part := range slices.Chunk(staging, r.chunk) {
		r.bounce = slices.Grow(r.bounce[:0], r.chunk)[:len(part)]
		if _, err := io.ReadFull(r.socket, r.bounce); err != nil {
			return err
		}
		copyUncached(part, r.bounce)
	}
	return nil
}
