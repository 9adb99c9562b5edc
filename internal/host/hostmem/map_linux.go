package hostmem

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/base/size"
)

// Map returns n zeroed, page-aligned, resident bytes, in huge pages if possible.
func Map(n int) ([]byte, error) {
	if err := checkAvailable(n); err != nil {
		return nil, err
	}
	return mapResident(-1, n, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// MapShared is like Map, but another process can map the same memory through the returned file.
func MapShared(n int) ([]byte, *os.File, error) {
	if err := checkAvailable(n); err != nil {
		return nil, nil, err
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
		b, err = Import(f, n)
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return b, f, nil
}

// Import maps the first n bytes of a file from MapShared. The file must be sealed against
// shrinking: otherwise its owner could crash this process with SIGBUS.
func Import(f *os.File, n int) ([]byte, error) {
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
	return mapResident(int(f.Fd()), n, unix.MAP_SHARED)
}

// Unmap frees what Map, MapShared or Import returned.
func Unmap(b []byte) error { return unix.Munmap(b) }

// mapResident maps memory and takes its page faults now, and not while the first frames arrive.
func mapResident(fd, n, flags int) ([]byte, error) {
	b, err := unix.Mmap(fd, 0, n, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only advice
	// Kernels before 5.14 answer EINVAL, and fault the pages in as they are used.
	if err := unix.Madvise(b, unix.MADV_POPULATE_WRITE); errors.Is(err, unix.ENOMEM) {
		_ = unix.Munmap(b)
		return nil, err
	}
	return b, nil
}

// checkAvailable rejects a size that Linux would overcommit, and then kill the process for using.
func checkAvailable(n int) error {
	if info, err := os.ReadFile("/proc/meminfo"); err == nil {
		if kib, ok := numberAfter(string(info), "MemAvailable:"); ok && n>>10 > kib {
			return fmt.Errorf("only %s of memory is available", size.String(kib<<10))
		}
	}
	if text, err := os.ReadFile("/sys/fs/cgroup/memory.max"); err == nil {
		if limit, ok := numberAfter(string(text), ""); ok && n > limit {
			return fmt.Errorf("this container is limited to %s of memory", size.String(limit))
		}
	}
	return nil
}

// numberAfter parses the first word after name in text.
func numberAfter(text, name string) (int, bool) {
	_, rest, _ := strings.Cut(text, name)
	words := strings.Fields(rest)
	if len(words) == 0 {
		return 0, false
	}
	n, err := strconv.Atoi(words[0])
	return n, err == nil
}
