package stages_test

import (
	"runtime"
	"strings"
)

// ownAllocations counts the allocations so far by the innermost function of this module on their
// stacks. It leaves out those within NATS, the test doubles, and the tests' own calls.
func ownAllocations() map[string]int64 {
	runtime.GC() // the profile is as of the last but one
	runtime.GC()
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, 2*n)
	n, _ = runtime.MemProfile(records, true)
	counts := map[string]int64{}
	for _, record := range records[:n] {
		var innermost string
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			name := frame.Function
			if innermost == "" && (strings.Contains(name, "nats-io") || strings.Contains(name, "verbstest.") || strings.Contains(name, "cudatest.")) ||
				strings.HasPrefix(name, "testing.") {
				innermost = ""
				break
			}
			if innermost == "" && strings.Contains(name, "/penstock/") {
				innermost = name
			}
		}
		if innermost != "" {
			counts[innermost] += record.AllocObjects
		}
	}
	return counts
}
