//go:build linux

package faults

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func proc(p *proctest.Process, name string) string {
	return fmt.Sprintf("/proc/%d/%s", p.Cmd.Process.Pid, name)
}

func stopped(p *proctest.Process) bool {
	threads, _ := filepath.Glob(proc(p, "task/*/status"))
	for _, path := range threads {
		if text, err := os.ReadFile(path); err == nil && !strings.Contains(string(text), "T (stopped)") {
			return false
		}
	}
	return len(threads) > 0
}

// holdings is what a process has from the kernel, apart from plain memory.
type holdings struct {
	Descriptors, SharedMappings            int
	QueuePairs, Completions, Registrations int
}

func (r *rig) holdings(p *proctest.Process) (h holdings) {
	r.Helper()
	descriptors, err := os.ReadDir(proc(p, "fd"))
	testenv.NoError(r, err)
	h.Descriptors, h.SharedMappings = len(descriptors), len(r.sharedFiles(p))
	if !onVerbs {
		return h
	}
	for kind, count := range map[string]*int{"qp": &h.QueuePairs, "cq": &h.Completions, "mr": &h.Registrations} {
		text, err := exec.Command("rdma", "-j", "resource", "show", kind).Output()
		testenv.NoError(r, err)
		var resources []struct{ PID int }
		testenv.NoError(r, json.Unmarshal(text, &resources))
		for _, resource := range resources { // the kernel notes the thread that made it
			if _, err := os.Stat(proc(p, fmt.Sprint("task/", resource.PID))); err == nil {
				*count++
			}
		}
	}
	return h
}

// sockets counts a process's open sockets.
func (r *rig) sockets(p *proctest.Process) (n int) {
	for _, fd := range testenv.Must(filepath.Glob(proc(p, "fd/*"))) {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, "socket:") { // it may have been closed meanwhile
			n++
		}
	}
	return n
}

var sharedLine = regexp.MustCompile(`\d+ +/memfd:`)

// sharedFiles names each mapping of shared memory by its inode.
func (r *rig) sharedFiles(p *proctest.Process) []string {
	r.Helper()
	mappings, err := os.ReadFile(proc(p, "maps"))
	testenv.NoError(r, err)
	return sharedLine.FindAllString(string(mappings), -1)
}

var residentLine = regexp.MustCompile(`(?m)^Rss(?:Anon|Shmem):\s+(\d+) kB`)

// memory returns a process's resident MiB, leaving out its program.
func (r *rig) memory(p *proctest.Process) (mib float64) {
	r.Helper()
	text, err := os.ReadFile(proc(p, "status"))
	testenv.NoError(r, err)
	for _, line := range residentLine.FindAllSubmatch(text, -1) {
		kib, _ := strconv.Atoi(string(line[1]))
		mib += float64(kib) / 1024
	}
	if mib == 0 {
		r.Fatalf("no resident memory in\n%s", text)
	}
	return mib
}

// checkMemory checks that a process has not grown by more than is allowed, which leaves room for Go's garbage
// collector. It cannot check under the race detector, whose own memory is far larger and is never returned.
func (r *rig) checkMemory(what string, p *proctest.Process, before, allowed float64) {
	r.Helper()
	after := r.memory(p)
	r.Logf("%s went from %.1f to %.1f MiB", what, before, after)
	if after > before+allowed && !testenv.Race {
		r.Errorf("that is more than %v MiB", allowed)
	}
}

// goroutines ends a process, and returns the stacks of its goroutines that belong to a connection.
func (r *rig) goroutines(p *proctest.Process) (ofConnections []string, all int) {
	r.Helper()
	p.Signal(syscall.SIGQUIT)
	p.Wait()
	_, dump, _ := strings.Cut(p.Log(), "SIGQUIT")
	for stack := range strings.SplitSeq(dump, "\n\n") {
		if !strings.HasPrefix(stack, "goroutine ") || !strings.Contains(stack, "/penstock/") {
			continue
		}
		all++
		if strings.Contains(stack, "/internal/stream.(*producerConn)") || strings.Contains(stack, "/internal/link/") && !strings.Contains(stack, "sock.(*Listener).serve(") {
			ofConnections = append(ofConnections, stack)
		}
	}
	if all == 0 {
		r.Fatalf("no goroutines in\n%s", dump)
	}
	return ofConnections, all
}

func (h holdings) within(limit holdings) bool {
	return h.Descriptors <= limit.Descriptors && h.SharedMappings <= limit.SharedMappings &&
		h.QueuePairs <= limit.QueuePairs && h.Completions <= limit.Completions && h.Registrations <= limit.Registrations
}
