// Package adcwords names the encodings of a TI radar's ADC words, for the command's flags.
package adcwords

import "github.com/penstock-go/penstock/stages/radar"

// Encodings lists the names of the encodings.
var Encodings = radar.Encodings()
