package tcplink

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"testing/iotest"
)

// Which way a socket is read depends on the CPU, so the conformance suite may try only one.
func TestEachWayToFillStagingTakesExactlyItsBytes(t *testing.T) {
	wire := make([]byte, 3*bounceBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(wire)
	for _, chunk := range []int{0, recordBytes, bounceBytes} {
		for _, n := range []int{0, 1, minDirectRead, bounceBytes - 1, bounceBytes, 2*bounceBytes + 77} {
			socket, got := bytes.NewReader(wire), make([]byte, n+4)
			r := stagingReader{socket: iotest.HalfReader(socket), chunk: chunk}
			if err := r.fill(got[3 : 3+n]); err != nil || !bytes.Equal(got[3:3+n], wire[:n]) || got[2]|got[3+n] != 0 || socket.Len() != len(wire)-n {
				t.Errorf("%d bytes in chunks of %d are wrong, and leave %d: %v", n, chunk, socket.Len(), err)
			}
			if err := r.fill(make([]byte, len(wire)+1)); !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
				t.Errorf("a short stream in chunks of %d gave %v", chunk, err)
			}
		}
	}
}

func TestCopyUncachedIsCopyAtEveryAlignment(t *testing.T) {
	src := make([]byte, 300)
	for i := range src {
		src[i] = byte(i%251 + 1)
	}
	for offset := range 70 {
		for n := range len(src) {
			got, want := make([]byte, 400), make([]byte, 400)
			copyUncached(got[offset:], src[len(src)-n:])
			copy(want[offset:], src[len(src)-n:])
			if !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at offset %d: %v", n, offset, got)
			}
		}
	}
}
