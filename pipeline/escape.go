package pipeline

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

func unprintable(r rune) bool { return !strconv.IsGraphic(r) || r == utf8.RuneError }

// quoteIfUnprintable quotes a word that a terminal would not show as it is.
func quoteIfUnprintable(word string) string {
	if strings.ContainsFunc(word, unprintable) {
		return strconv.Quote(word)
	}
	return word
}

// escapeControls writes unprintable characters as Go escapes. It keeps the newlines and tabs of a stack trace.
func escapeControls(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if unprintable(r) && r != '\n' && r != '\t' {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
