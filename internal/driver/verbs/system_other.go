//go:build !linux || !cgo

package verbs

import "github.com/penstock-go/penstock/internal/driver/dynlib"

// In this build, load always fails.
func system() (Driver, error) { return nil, load(new(dynlib.Library)) }
