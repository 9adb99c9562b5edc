//go:build amd64 || arm64

package audit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
)

// An identity is how the eBPF programs recognise a process: its PID namespace, and its PID in that namespace.
type identity struct {
	device, inode uint64
	pid           int
}

// A process is the target, as /proc shows it.
type process struct {
	identity
	proc     procfs.Proc
	dir      string
	command  string
	memory   *os.File // reads fail once the process has ended or called exec
	counters int64    // the address of package bytecount's table, or 0
}

func openProcess(pid int) (*process, error) {
	proc, err := procfs.NewProc(pid)
	var status procfs.ProcStatus
	if err == nil {
		status, err = proc.NewStatus()
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("there is no process %d; a container sees the host's processes only with --pid host", pid)
	case err != nil:
		return nil, err
	case status.TGID != pid:
		return nil, fmt.Errorf("%d is a thread: audit its process, %d", pid, status.TGID)
	}
	p := &process{identity: identity{pid: pid}, proc: proc, dir: "/proc/" + strconv.Itoa(pid), command: status.Name}
	if n := len(status.NSpids); n > 0 {
		p.pid = int(status.NSpids[n-1])
	}
	var namespace unix.Stat_t
	if err = unix.Stat(p.dir+"/ns/pid", &namespace); err == nil {
		p.memory, err = os.Open(p.dir + "/mem")
	}
	if errors.Is(err, unix.ESRCH) || errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("process %d has ended, or is part of the kernel", pid)
	} else if err != nil {
		return nil, fmt.Errorf("inspect process %d: %w", pid, err)
	}
	// Inside the kernel, device numbers are encoded differently than in stat.
	p.device, p.inode = uint64(unix.Major(namespace.Dev))<<20|uint64(unix.Minor(namespace.Dev)), namespace.Ino
	return p, nil
}

// mappings returns the process's memory mappings, or none if it has ended.
func (p *process) mappings() []*procfs.ProcMap {
	all, _ := p.proc.ProcMaps()
	return all
}

// onHost reports whether an address is in host memory. CUDA reserves device addresses with mappings that cannot be read.
func onHost(all []*procfs.ProcMap, address uint64) bool {
	i := sort.Search(len(all), func(i int) bool { return uint64(all[i].EndAddr) > address })
	return address != onDevice && (i == len(all) || uint64(all[i].StartAddr) > address || all[i].Perms.Read)
}

// findCounters looks for package bytecount's table. It reads only the initialised data of the program and its libraries.
func (p *process) findCounters(all []*procfs.ProcMap) {
	const step = 1 << 20
	buffer := make([]byte, step+bytecount.Size)
	for _, m := range all {
		isData := *m.Perms == procfs.ProcMapPermissions{Read: true, Write: true, Private: true}
		isFile := strings.HasPrefix(m.Pathname, "/") && !strings.HasPrefix(m.Pathname, "/dev/")
		isCode := func(other *procfs.ProcMap) bool { return other.Pathname == m.Pathname && other.Perms.Execute }
		if !isData || !isFile || !slices.ContainsFunc(all, isCode) {
			continue
		}
		for at := m.StartAddr; at < m.EndAddr; at += step {
			n, _ := p.memory.ReadAt(buffer[:min(uintptr(len(buffer)), m.EndAddr-at)], int64(at))
			if i := bytecount.Find(buffer[:n]); i >= 0 {
				p.counters = int64(at) + int64(i)
				return
			}
		}
	}
}

// readCounters returns the payload counters, which are zero if the program has none.
func (p *process) readCounters() (table *[bytecount.Size]byte, alive bool) {
	table = new([bytecount.Size]byte)
	if p.counters == 0 {
		return table, len(p.mappings()) > 0
	}
	_, err := p.memory.ReadAt(table[:], p.counters)
	return table, err == nil
}

// fdTarget returns the file that a descriptor refers to, or "" if it is closed.
func (p *process) fdTarget(fd uint32) string {
	target, _ := os.Readlink(fmt.Sprintf("%s/fd/%d", p.dir, fd))
	return target
}

// softRoCEDevices lists the Soft-RoCE devices that the process has open.
func (p *process) softRoCEDevices() (devices []string) {
	targets, _ := p.proc.FileDescriptorTargets()
	for _, target := range targets {
		if node, ok := strings.CutPrefix(target, "/dev/infiniband/"); ok {
			name, _ := os.ReadFile("/sys/class/infiniband_verbs/" + node + "/ibdev")
			device := strings.TrimSpace(string(name))
			if _, err := os.Stat("/sys/class/infiniband/" + device + "/parent"); err == nil && !slices.Contains(devices, device) {
				devices = append(devices, device)
			}
		}
	}
	return devices
}

// cudaLibrary returns a path by which this process can open the target's CUDA driver library, or "" if none is loaded.
func (p *process) cudaLibrary(all []*procfs.ProcMap) string {
	for _, m := range all {
		if strings.HasPrefix(filepath.Base(m.Pathname), "libcuda.so") {
			// This link works even if the file has been replaced, but only root may follow it.
			exact := fmt.Sprintf("%s/map_files/%x-%x", p.dir, m.StartAddr, m.EndAddr)
			if _, err := os.Stat(exact); err == nil {
				return exact
			}
			return p.dir + "/root" + m.Pathname
		}
	}
	return ""
}
