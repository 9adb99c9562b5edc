//go:build !race

package testenv

// Race reports whether the race detector is on. It allocates, so allocation counts are then meaningless.
const Race = false
