//go:build !linux

package clock

// readKernel knows nothing on this system.
func readKernel() Kernel { return Kernel{} }
