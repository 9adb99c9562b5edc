//go:build !linux || !cgo

package cuda

// In this build, Load always fails.
func load() (Driver, error) { return nil, lib.Load(search) }

// WithContext fails in this build.
func WithContext(uintptr, func() error) error { return lib.Load(search) }
