package stagekit

import (
	"bytes"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/penstock-go/penstock/internal/base/size"
)

// ReadText reads a user's text file and passes it through [DecodeText]. More than limit bytes are an error.
func ReadText(r io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if err != nil {
		return nil, err
	}
	if len(data) > limit {
		return nil, fmt.Errorf("it is over %s long", size.String(limit))
	}
	return DecodeText(data), nil
}

// DecodeText converts text, as any editor may have saved it, to UTF-8 with "\n" line endings. A byte order
// mark selects UTF-8 or UTF-16 and is removed. Text without one is taken to be UTF-8. Trailing NUL bytes and
// a DOS end-of-file mark are removed too.
func DecodeText(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // cannot fail: bad UTF-16 becomes U+FFFD
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	return bytes.TrimRight(text, "\x00\x1a")
}
