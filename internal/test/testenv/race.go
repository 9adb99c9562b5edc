//go:build race

package testenv

// Race says that the race detector is on. It allocates, so counts of allocations mean nothing.
const Race = true
