package hostmem

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
)

// Map is [Map] with this paging.
func (p Paging) Map(n int) ([]byte, error) {
	if err := checkAvailable(n); err != nil {
		return nil, err
	}
	return p.mmap(-1, n, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// MapShared is [MapShared] with this paging.
func (p Paging) MapShared(n int) ([]byte, *os.File, error) {
	if err := checkAvailable(n); err != nil {
		return nil, nil, err
	}
	if p == Sparse && strictOvercommit() {
		p = Resident
	}
	fd, err := unix.MemfdCreate("penstock", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nil, fmt.Errorf("memfd_create: %w", err)
	}
	f := os.NewFile(uintptr(fd), "memfd:penstock")
	var b []byte
	if err = f.Truncate(int64(n)); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		b, err = p.Import(f, n)
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return b, f, nil
}

// Import is [Import] with this paging. The file must be sealed against
// shrinking: otherwise its owner could crash this process with SIGBUS.
func (p Paging) Import(f *os.File, n int) ([]byte, error) { return p.mapFile(f, n, readWrite) }

// ImportReadOnly is like [Import], but a write to the memory is a fault.
func ImportReadOnly(f *os.File, n int) ([]byte, error) { return Resident.mapFile(f, n, unix.PROT_READ) }

const readWrite = unix.PROT_READ | unix.PROT_WRITE

func (p Paging) mapFile(f *os.File, n, rights int) ([]byte, error) {
	seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, errors.New("the file is not a memfd sealed against shrinking")
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() < int64(n) {
		return nil, fmt.Errorf("the file holds %d bytes, not %d", info.Size(), n)
	}
	return p.mmap(int(f.Fd()), n, rights, unix.MAP_SHARED)
}

// Unmap frees what Map, MapShared or Import returned.
func Unmap(b []byte) error { return unix.Munmap(b) }

// mapping limits the calls of mmap in progress. Each holds a thread, and hundreds of streams may start at once.
var mapping = make(chan struct{}, 4)

func (p Paging) mmap(fd, n, rights, flags int) ([]byte, error) {
	mapping <- struct{}{}
	defer func() { <-mapping }()
	b, err := unix.Mmap(fd, 0, n, rights, flags)
	if err != nil {
		return nil, err
	}
	if p == Sparse {
		_ = unix.Madvise(b, unix.MADV_NOHUGEPAGE) // only advice
		return b, nil
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only advice
	populate := unix.MADV_POPULATE_WRITE
	if rights != readWrite {
		populate = unix.MADV_POPULATE_READ
	}
	// Kernels before 5.14 answer EINVAL, and fault the pages in as they are used. EFAULT stands for SIGBUS: see strictOvercommit.
	if err := unix.Madvise(b, populate); errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EFAULT) {
		_ = unix.Munmap(b)
		return nil, unix.ENOMEM
	}
	return b, nil
}

// strictOvercommit reports whether Linux may refuse a page of a memfd. It counts each only when that is first touched, and a
// refusal is then a SIGBUS for whichever process touched it. A memfd has no other limit, as it is not in /dev/shm.
func strictOvercommit() bool {
	mode, _ := numberAfter("/proc/sys/vm/overcommit_memory", "")
	return mode == 2
}

// checkAvailable rejects a size that Linux would overcommit, and then kill the process for using.
func checkAvailable(n int) error {
	if kib, ok := numberAfter("/proc/meminfo", "MemAvailable:"); ok && n>>10 > kib {
		return fmt.Errorf("only %s of memory is available", size.String(kib<<10))
	}
	if limit := cgroupLimit(""); n > limit {
		return fmt.Errorf("this container is limited to %s of memory", size.String(limit))
	}
	return nil
}

// Total returns the size of the host's memory, or this process's limit if that is less.
func Total() int {
	if kib, ok := numberAfter("/proc/meminfo", "MemTotal:"); ok {
		return min(kib<<10, cgroupLimit(""))
	}
	return cgroupLimit("")
}

// cgroupLimit returns the lowest limit on memory of the process's cgroup and its parents, in the file system at root.
func cgroupLimit(root string) int {
	groups, _ := os.ReadFile(root + "/proc/self/cgroup") // without it, only the top group is read
	_, group, _ := strings.Cut("\n"+string(groups), "\n0::")
	group, _, _ = strings.Cut(group, "\n")
	files := []string{"memory/memory.limit_in_bytes", "memory.max"} // as a container sees them in versions 1 and 2
	for dir := path.Clean("/" + group); dir != "/"; dir = path.Dir(dir) {
		files = append(files, dir+"/memory.max")
	}
	lowest := math.MaxInt
	for _, file := range files {
		if limit, ok := numberAfter(root+"/sys/fs/cgroup/"+file, ""); ok {
			lowest = min(lowest, limit)
		}
	}
	return lowest
}

// numberAfter parses the first word after name in a file.
func numberAfter(file, name string) (n int, ok bool) {
	text, _ := os.ReadFile(file) // a file that cannot be read has no number
	_, rest, _ := strings.Cut(string(text), name)
	_, err := fmt.Sscan(rest, &n)
	return n, err == nil
}

const (
	preferredPolicy = 1 // MPOL_PREFERRED: falls back to other nodes if this one is full
	moveFlag        = 2 // MPOL_MF_MOVE
	maxNodes        = 1024
)

// MoveTo moves the pages that lie wholly in b to a NUMA node. It skips pages that are pinned or that
// another process has mapped.
func MoveTo(b []byte, node int) error {
	page := uintptr(os.Getpagesize())
	start, end := (Addr(b)+page-1)&^(page-1), (Addr(b)+uintptr(len(b)))&^(page-1)
	if node < 0 || node >= maxNodes {
		return unix.EINVAL
	}
	if end <= start {
		return nil
	}
	var mask [maxNodes / 64]uint64
	mask[node/64] = 1 << (node % 64)
	if _, _, errno := unix.Syscall6(unix.SYS_MBIND, start, end-start, preferredPolicy, uintptr(unsafe.Pointer(&mask)), maxNodes+1, moveFlag); errno != 0 {
		return errno
	}
	return nil
}
