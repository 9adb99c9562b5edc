package rdma_test

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/driver/verbs/verbstest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/rdma"
)

func TestLockedMemoryLimitIsExplained(t *testing.T) {
	const limit = 32 << 10
	test := func(t *testing.T) {
		domain := testenv.Must(open(t, "").NewDomain())
		var old unix.Rlimit
		testenv.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
		testenv.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: old.Max}))
		defer func() { testenv.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()

		// Root is exempt, so give up its capabilities on a thread that ends with its goroutine.
		result := make(chan error)
		go func() {
			runtime.LockOSThread()
			err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0])
			if err == nil {
				_, err = domain.Alloc(3<<20, rdma.Target)
			}
			result <- err
		}()
		wantError(t, <-result, rdma.ErrLockedMemory, "3 MiB", "32 KiB", "ulimit -l")
	}
	t.Run("mock", func(t *testing.T) {
		verbstest.Install(t).NICs[0].HostLimit = limit
		test(t)
	})
	t.Run("verbs", test)
}
