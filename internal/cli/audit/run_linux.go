//go:build amd64 || arm64

package audit

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/internal/observe/bytecount"
)

// interval is how often the counts are read. Reading often resolves file descriptors and addresses while they still exist, and
// leaves a recent reading if the process ends.
const interval = 200 * time.Millisecond

// Run audits a process until the duration has passed, the process ends, or ctx ends.
func Run(ctx context.Context, pid int, duration time.Duration) (*Report, error) {
	return run(ctx, pid, duration, func() {})
}

// run calls started when the counting has begun.
func run(ctx context.Context, pid int, duration time.Duration, started func()) (*Report, error) {
	target, err := openProcess(pid)
	if err != nil {
		return nil, explain(err)
	}
	defer target.memory.Close()
	p, err := newProbes()
	if err != nil {
		return nil, explain(err)
	}
	defer p.close()
	if err := p.trace("sys_exit", onSyscallExit(target.identity, p.calls, p.lost)); err != nil {
		return nil, explain(err)
	}
	mappings := target.mappings()
	target.findCounters(mappings)
	r := &Report{PID: pid, Command: target.command, Unseen: []string{}, hasCounters: target.counters != 0, softRoCE: target.softRoCEDevices()}
	library := target.cudaLibrary(mappings)
	if library != "" {
		if err := p.watchCUDA(target.identity, pid, library); err != nil {
			r.blindSpot = "CUDA's copies, because its library cannot be probed: " + explain(err).Error()
		} else {
			r.CUDA = new(CUDA)
		}
	}
	schedulerErr := p.watchScheduler(target.identity)

	m := &meter{probes: p, target: target, calls: map[callKey]call{}, copies: map[copyKey]cudaCopy{}}
	first, alive := m.read(new(Report))
	if !alive {
		return nil, fmt.Errorf("process %d has ended", pid)
	}
	start := time.Now()
	started()
	for over := false; !over; {
		select {
		case <-time.After(min(interval, duration-time.Since(start))):
		case <-ctx.Done():
		}
		elapsed := time.Since(start)
		over = elapsed >= duration || ctx.Err() != nil
		last, alive := m.read(r)
		if !alive {
			r.Unseen = append(r.Unseen, "the last moments of the process, which ended during the audit")
			break
		}
		r.Seconds, r.Streams = elapsed.Seconds(), append([]bytecount.Count{}, bytecount.Between(first, last)...)
	}

	var lost uint64
	var perCPU []delayHistogram
	if err := errors.Join(m.failure, p.lost.Lookup(uint32(0), &lost), p.histogram.Lookup(uint32(0), &perCPU)); err != nil {
		return nil, fmt.Errorf("read the kernel's counts: %w", err)
	}
	switch {
	case r.blindSpot != "":
	case lost > 0:
		r.blindSpot = fmt.Sprintf("%d calls, because the eBPF maps were full: try a shorter --duration", lost)
	case r.CUDA != nil && r.CUDA.Unsized > 0:
		r.blindSpot = fmt.Sprintf("the sizes of %d batched or array CUDA copies", r.CUDA.Unsized)
	case library == "" && target.cudaLibrary(target.mappings()) != "":
		r.blindSpot = "CUDA's copies, because CUDA was loaded during the audit: run it again"
	}
	if schedulerErr == nil {
		r.Delay = summarize(perCPU)
	} else {
		r.Unseen = append(r.Unseen, "scheduling delay: "+schedulerErr.Error())
	}
	r.setVerdict()
	return r, nil
}

// A meter converts the running totals in the eBPF maps into a report's counts.
type meter struct {
	*probes
	target  *process
	calls   map[callKey]call
	copies  map[copyKey]cudaCopy
	failure error
}

type (
	call struct {
		counted uint64
		socket  bool
	}
	cudaCopy struct {
		counted          uint64
		toHost, fromHost bool
	}
)

// read adds the bytes that have moved since the last call to r, and returns the process's payload counters from the same
// moment. It adds nothing if the process has ended.
func (m *meter) read(r *Report) (table *[bytecount.Size]byte, alive bool) {
	calls, err := entries[callKey, uint64](m.probes.calls)
	copies, err2 := entries[copyKey, copyValue](m.probes.copies)
	m.failure = errors.Join(m.failure, err, err2)
	if table, alive = m.target.readCounters(); !alive {
		return nil, false
	}
	for key, bytes := range calls {
		c := m.calls[key]
		if bytes == c.counted {
			continue
		}
		// The descriptor may have been closed or reused. Its bytes still count, but perhaps in the wrong category.
		if file := m.target.fdTarget(key.FD); file != "" {
			c.socket = strings.HasPrefix(file, "socket:")
		}
		traffic := &r.Files
		if c.socket {
			traffic = &r.Sockets
		}
		if key.Out != 0 {
			traffic.Out += bytes - c.counted
		} else {
			traffic.In += bytes - c.counted
		}
		m.calls[key] = call{bytes, c.socket}
	}

	var mappings []*procfs.ProcMap
	for key, value := range copies {
		c, known := m.copies[key]
		if !known {
			if mappings == nil {
				mappings = m.target.mappings()
			}
			c.toHost, c.fromHost = onHost(mappings, value.To), onHost(mappings, value.From)
		}
		bytes := value.Bytes - c.counted
		c.counted = value.Bytes
		m.copies[key] = c
		switch {
		case r.CUDA == nil:
		case key.Shape == unsized:
			r.CUDA.Unsized += bytes
		case c.toHost && c.fromHost:
			r.CUDA.HostToHost += bytes
		case c.toHost:
			r.CUDA.DeviceToHost += bytes
		case c.fromHost:
			r.CUDA.HostToDevice += bytes
		default:
			r.CUDA.DeviceToDevice += bytes
		}
	}
	return table, true
}

// entries reads a whole map in batches, so that its counts are from nearly the same moment.
func entries[K comparable, V any](m *ebpf.Map) (map[K]V, error) {
	const batch = 1024
	all, keys, values := map[K]V{}, make([]K, batch), make([]V, batch)
	for cursor := new(ebpf.MapBatchCursor); ; {
		n, err := m.BatchLookup(cursor, keys, values, nil)
		for i := range n {
			all[keys[i]] = values[i]
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return all, nil
		} else if err != nil {
			return all, err
		}
	}
}

// explain adds the fix to an error that is caused by missing privileges or kernel support.
func explain(err error) error {
	switch _, rejected := errors.AsType[*ebpf.VerifierError](err); {
	case rejected || errors.Is(err, ebpf.ErrNotSupported) || errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT):
		return fmt.Errorf("%w: an audit needs Linux 5.8 or later, built with CONFIG_BPF_EVENTS and CONFIG_UPROBE_EVENTS", err)
	case !errors.Is(err, fs.ErrPermission):
		return err
	}
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	_ = unix.Capget(&header, &sets[0]) // if it fails, every capability is reported as missing
	has := func(c int) bool { return sets[c/32].Effective&(1<<(c%32)) != 0 }
	var lacks []string
	for _, c := range []struct {
		name string
		has  bool
	}{
		{"BPF", has(unix.CAP_BPF) || has(unix.CAP_SYS_ADMIN)},
		{"PERFMON", has(unix.CAP_PERFMON) || has(unix.CAP_SYS_ADMIN)},
		{"SYS_PTRACE", has(unix.CAP_SYS_PTRACE)},
	} {
		if !c.has {
			lacks = append(lacks, c.name)
		}
	}
	if lacks == nil && !has(unix.CAP_SYS_ADMIN) {
		lacks = []string{"SYS_ADMIN"} // for uprobes, on newer kernels
	}
	if lacks == nil {
		return fmt.Errorf("%w: this process has the capabilities, so a user namespace, seccomp, AppArmor or kernel lockdown refuses it: run it as root on the host", err)
	}
	return fmt.Errorf("not permitted: this process lacks CAP_%s; run it with sudo (docker: --pid host --cap-add %s)",
		strings.Join(lacks, ", CAP_"), strings.Join(lacks, " --cap-add "))
}
