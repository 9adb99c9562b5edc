// Package videocodec has the facts about video codecs that several layers need.
package videocodec

import "strings"

// MaxReorder is the most pictures that H.264 and H.265 let come before a picture in the stream, but after it on the screen.
const MaxReorder = 16

// Title returns a codec's name as it is written in a sentence, such as "H.264" for "h264".
func Title(codec string) string { return strings.Replace(strings.ToUpper(codec), "H26", "H.26", 1) }
