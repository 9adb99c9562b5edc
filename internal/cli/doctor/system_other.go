//go:build !linux

package doctor

func tryXDP() string { return "it needs Linux" }

func readClock() *Clock { return nil }
