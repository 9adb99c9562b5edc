package stagekit

import (
	"strings"
	"testing"
)

func TestReadText(t *testing.T) {
	for text, want := range map[string]string{
		"":                             "",
		"a":                            "a",
		"\ufeffa\r\nb\rc\n\x1a":        "a\nb\nc\n",
		"\xff\xfe\xb5\x00\r\x00\n\x00": "µ\n",
		"\xfe\xff\x00\xb5\x00\r\x00\n": "µ\n",
		"\xff\xfea\x00\x00\xd8":        "a\ufffd",     // half of a surrogate pair
		"a\x00b\x00c":                  "a\x00b\x00c", // UTF-16 needs a byte order mark
		"Latin-1 \xe9":                 "Latin-1 \xe9",
	} {
		if got, err := ReadText(strings.NewReader(text), 16); err != nil || string(got) != want {
			t.Errorf("%q gave %q, %v; want %q", text, got, err, want)
		}
	}
	if _, err := ReadText(strings.NewReader("12345"), 4); err == nil {
		t.Error("text over the limit was accepted")
	}
}
