//go:build amd64 || arm64

package audit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
)

// An identity is how eBPF recognises a process: by its namespace, and its number there.
type identity struct {
	device, inode uint64
	pid           int
}

// A process is the target, as /proc shows it.
type process struct {
	identity
	dir      string
	command  string
	memory   *os.File // it reads nothing once the process has ended or become another program
	odometer int64    // its address, or 0
}

var statusLine = regexp.MustCompile(`(?m)^(Name|Tgid|NSpid):\s*(.*)$`)

func openProcess(pid int) (*process, error) {
	p := &process{dir: "/proc/" + strconv.Itoa(pid)}
	text, err := os.ReadFile(p.dir + "/status")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no process %d; from a container, the host's are seen only with --pid host", pid)
	} else if err != nil {
		return nil, err
	}
	status := map[string]string{}
	for _, match := range statusLine.FindAllStringSubmatch(string(text), -1) {
		status[match[1]] = match[2]
	}
	if status["Tgid"] != strconv.Itoa(pid) {
		return nil, fmt.Errorf("%d is a thread: audit its process, %s", pid, status["Tgid"])
	}
	p.command, p.pid = status["Name"], pid
	if numbers := strings.Fields(status["NSpid"]); len(numbers) > 0 {
		p.pid, _ = strconv.Atoi(numbers[len(numbers)-1])
	}
	var namespace unix.Stat_t
	if err = unix.Stat(p.dir+"/ns/pid", &namespace); err == nil {
		p.memory, err = os.Open(p.dir + "/mem")
	}
	if errors.Is(err, unix.ESRCH) || errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("process %d has ended, or is part of the kernel", pid)
	} else if err != nil {
		return nil, fmt.Errorf("look into process %d: %w", pid, err)
	}
	// The kernel numbers devices in a way of its own.
	p.device, p.inode = uint64(unix.Major(namespace.Dev))<<20|uint64(unix.Minor(namespace.Dev)), namespace.Ino
	return p, nil
}

// A mapping is a line of /proc/PID/maps.
type mapping struct {
	start, end uint64
	rights     string
	path       string
}

func (p *process) mappings() (all []mapping) {
	text, _ := os.ReadFile(p.dir + "/maps") // none, once it has ended
	for line := range strings.Lines(string(text)) {
		var m mapping
		if _, err := fmt.Sscanf(line, "%x-%x %s", &m.start, &m.end, &m.rights); err != nil {
			continue
		}
		if i := strings.IndexByte(line, '/'); i >= 0 {
			m.path = strings.TrimSuffix(line[i:], "\n")
		}
		all = append(all, m)
	}
	return all
}

// onHost reports whether the CPU can read an address. CUDA reserves the addresses of device memory
// with mappings that allow nothing.
func onHost(all []mapping, address uint64) bool {
	i := sort.Search(len(all), func(i int) bool { return all[i].end > address })
	return address != onDevice && (i == len(all) || all[i].start > address || all[i].rights[0] == 'r')
}

// findOdometer searches the initialised data of the program and its libraries, and nothing else.
func (p *process) findOdometer(all []mapping) {
	const step = 1 << 20
	buffer := make([]byte, step+bytecount.Size)
	for _, m := range all {
		isCode := func(other mapping) bool { return other.path == m.path && strings.Contains(other.rights, "x") }
		if m.rights != "rw-p" || m.path == "" || strings.HasPrefix(m.path, "/dev/") || !slices.ContainsFunc(all, isCode) {
			continue
		}
		for at := m.start; at < m.end; at += step {
			n, _ := p.memory.ReadAt(buffer[:min(uint64(len(buffer)), m.end-at)], int64(at))
			if i := bytecount.Find(buffer[:n]); i >= 0 {
				p.odometer = int64(at) + int64(i)
				return
			}
		}
	}
}

// read returns the odometer, which is zero if there is none, or false if the process has ended.
func (p *process) read() (table *[bytecount.Size]byte, alive bool) {
	table = new([bytecount.Size]byte)
	if p.odometer == 0 {
		return table, len(p.mappings()) > 0
	}
	_, err := p.memory.ReadAt(table[:], p.odometer)
	return table, err == nil
}

// describe returns what a descriptor is open on, or "" if it is closed.
func (p *process) describe(fd uint32) string {
	target, _ := os.Readlink(fmt.Sprintf("%s/fd/%d", p.dir, fd))
	return target
}

// emulatedCards lists the Soft-RoCE devices that the process has open.
func (p *process) emulatedCards() (cards []string) {
	descriptors, _ := filepath.Glob(p.dir + "/fd/*")
	for _, fd := range descriptors {
		target, _ := os.Readlink(fd)
		if node, ok := strings.CutPrefix(target, "/dev/infiniband/"); ok {
			name, _ := os.ReadFile("/sys/class/infiniband_verbs/" + node + "/ibdev")
			card := strings.TrimSpace(string(name))
			if _, err := os.Stat("/sys/class/infiniband/" + card + "/parent"); err == nil && !slices.Contains(cards, card) {
				cards = append(cards, card)
			}
		}
	}
	return cards
}

// cudaLibrary returns the path, from here, of the driver library that the process has loaded, or "".
func (p *process) cudaLibrary(all []mapping) string {
	for _, m := range all {
		if strings.HasPrefix(filepath.Base(m.path), "libcuda.so") {
			// This link holds even if the file has been replaced, but only root may follow it.
			exact := fmt.Sprintf("%s/map_files/%x-%x", p.dir, m.start, m.end)
			if _, err := os.Stat(exact); err == nil {
				return exact
			}
			return p.dir + "/root" + m.path
		}
	}
	return ""
}
