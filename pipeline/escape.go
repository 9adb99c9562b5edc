package pipeline

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

func isOdd(r rune) bool { return !strconv.IsGraphic(r) || r == utf8.RuneError }

// quoteIfOdd quotes a word that a terminal would not show as it is.
func quoteIfOdd(word string) string {
	if strings.ContainsFunc(word, isOdd) {
		return strconv.Quote(word)
	}
	return word
}

// escapeControls writes such characters as Go escapes. It keeps the newlines and tabs of a stack trace.
func escapeControls(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if isOdd(r) && r != '\n' && r != '\t' {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}
