package stages_test

import (
	"runtime"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/pipeline"
)

// ownAllocations counts the allocations so far by the innermost function of this module on their
// stacks. It leaves out those within NATS, the mocks, and the tests' own calls.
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

// checkProfileWorks is the positive control of the allocation tests, which would pass on an empty profile.
func checkProfileWorks(t *testing.T) {
	t.Helper()
	const function, calls = "github.com/penstock-go/penstock/pipeline.Format.String", 100
	before, done := ownAllocations()[function], make(chan struct{})
	go func() { // outside the test's goroutine, whose allocations are left out
		defer close(done)
		for range calls {
			_ = pipeline.Format{Shape: []int{1, 2}}.String()
		}
	}()
	<-done
	if got := ownAllocations()[function] - before; got < calls {
		t.Fatalf("the profile has %d allocations for %d calls of %s", got, calls, function)
	}
}
