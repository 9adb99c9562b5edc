// Package version reports the version of this build.
package version

import "runtime/debug"

// stamp is set by scripts/release, with the linker's -X.
var stamp string

// String returns the release's version, or else the module version that the Go toolchain recorded.
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
