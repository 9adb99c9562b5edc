//go:build !linux || !cgo

package nvml

import "fmt"

var errNoLibrary = fmt.Errorf("%w: it takes Linux and a build with cgo", ErrUnavailable)

// DriverVersion fails in this build.
func DriverVersion() (string, error) { return "", errNoLibrary }

// A Device is one GPU.
type Device struct{}

// Open fails in this build.
func Open(string) (*Device, error) { return nil, errNoLibrary }

// Utilization fails in this build.
func (*Device) Utilization() (Utilization, error) { return Utilization{}, errNoLibrary }

// Memory fails in this build.
func (*Device) Memory() (Usage, error) { return Usage{}, errNoLibrary }

// BAR1 fails in this build.
func (*Device) BAR1() (Usage, error) { return Usage{}, errNoLibrary }

// Throughput fails in this build.
func (*Device) Throughput() (Throughput, error) { return Throughput{}, errNoLibrary }

// Link fails in this build.
func (*Device) Link() (Link, error) { return Link{}, errNoLibrary }

// Virtualization fails in this build.
func (*Device) Virtualization() (string, error) { return "", errNoLibrary }
