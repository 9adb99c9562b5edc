//go:build amd64 || arm64

package audit

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/rlimit"
	"golang.org/x/sys/unix"
)

// probes is what is loaded into the kernel. Nothing is pinned, so it all goes when this process does.
type probes struct {
	calls, copies, lost, since, histogram *ebpf.Map
	open                                  []io.Closer
}

func newProbes() (*probes, error) {
	_ = rlimit.RemoveMemlock() // only kernels before 5.11 need it, and there the maps will fail instead
	p := new(probes)
	for _, m := range []struct {
		into       **ebpf.Map
		kind       ebpf.MapType
		key, value any
		entries    uint32
	}{
		{&p.calls, ebpf.Hash, callKey{}, uint64(0), 1 << 14},
		{&p.copies, ebpf.Hash, copyKey{}, copyValue{}, 1 << 16},
		{&p.lost, ebpf.Array, uint32(0), uint64(0), 1},
		{&p.since, ebpf.Hash, uint64(0), uint64(0), 1 << 14},
		{&p.histogram, ebpf.PerCPUArray, uint32(0), delays{}, 1},
	} {
		made, err := ebpf.NewMap(&ebpf.MapSpec{Type: m.kind, KeySize: uint32(binary.Size(m.key)), ValueSize: uint32(binary.Size(m.value)), MaxEntries: m.entries})
		if err != nil {
			p.close()
			return nil, fmt.Errorf("make an eBPF map: %w", err)
		}
		*m.into, p.open = made, append(p.open, made)
	}
	return p, nil
}

// close detaches all at once, as each link takes the kernel a good while.
func (p *probes) close() {
	var all sync.WaitGroup
	for _, c := range p.open {
		all.Go(func() { c.Close() })
	}
	all.Wait()
}

func (p *probes) load(kind ebpf.ProgramType, attach ebpf.AttachType, ins asm.Instructions) (*ebpf.Program, error) {
	// The kernel lets only a program under a licence that is compatible with its own read a call's arguments.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "penstock_audit", Type: kind, AttachType: attach, Instructions: ins, License: "Dual BSD/GPL"})
	if err == nil {
		p.open = append(p.open, program)
	}
	return program, err
}

func (p *probes) keep(l link.Link, err error) error {
	if err == nil {
		p.open = append(p.open, l)
	}
	return err
}

func (p *probes) trace(tracepoint string, ins asm.Instructions) error {
	program, err := p.load(ebpf.RawTracepoint, ebpf.AttachNone, ins)
	if err == nil {
		err = p.keep(link.AttachRawTracepoint(link.RawTracepointOptions{Name: tracepoint, Program: program}))
	}
	if err != nil {
		return fmt.Errorf("attach to the tracepoint %s: %w", tracepoint, err)
	}
	return nil
}

func (p *probes) watchScheduler(id identity) error {
	// The program that starts each wait comes last.
	if err := errors.Join(p.trace("sched_wakeup", onWakeup(p.since)), p.trace("sched_wakeup_new", onNewTask(p.since))); err != nil {
		return err
	}
	return p.trace("sched_switch", onSwitch(id, p.since, p.histogram))
}

// copyFunctions sorts the driver's exports, of which the first match counts. Names without a version
// that also have one are the 32-bit calls of CUDA 3.1. Copies between peers never touch the host.
var copyFunctions = []struct {
	name  *regexp.Regexp
	shape shape
}{
	{regexp.MustCompile(`^cuMemcpy((Async)?|(HtoD|DtoH|DtoD)(Async)?_v2)(_pt[ds][sz])?$`), linear},
	{regexp.MustCompile(`^cuMemcpy2D(Async|Unaligned)?_v2(_pt[ds][sz])?$`), plane},
	{regexp.MustCompile(`^cuMemcpy3D(Async)?_v2(_pt[ds][sz])?$`), volume},
	{regexp.MustCompile(`^cuMemcpy((HtoA|AtoH)(Async)?_v2|\w*(Batch|WithAttributes)\w*)(_pt[ds][sz])?$`), unsized},
}

func (p *probes) watchCUDA(id identity, pid int, library string) error {
	file, err := elf.Open(library)
	if err != nil {
		return err
	}
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	if err != nil {
		return err
	}
	executable, err := link.OpenExecutable(library)
	if err != nil {
		return err
	}
	names, seen := map[shape][]string{}, map[uint64]bool{}
	for _, symbol := range symbols {
		for _, f := range copyFunctions {
			if symbol.Value != 0 && !seen[symbol.Value] && f.name.MatchString(symbol.Name) { // two names may be one function
				names[f.shape], seen[symbol.Value] = append(names[f.shape], symbol.Name), true
			}
		}
	}
	if len(names) == 0 {
		return errors.New("the library exports no copy function")
	}
	for shape, functions := range names {
		if err := p.uprobes(executable, functions, pid, onCopy(id, shape, p.copies, p.lost)); err != nil {
			return err
		}
	}
	return nil
}

// multiUprobes says whether one link may carry many uprobes. Without that, detaching some forty takes
// seconds. Linux has it from 6.6, but before 6.10 such a link may fire on the main thread alone.
var multiUprobes = func() bool {
	var name unix.Utsname
	var major, minor int
	_ = unix.Uname(&name) // if either fails, the version is 0
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return major > 6 || major == 6 && minor >= 10
}

func (p *probes) uprobes(executable *link.Executable, functions []string, pid int, ins asm.Instructions) error {
	if multiUprobes() {
		program, err := p.load(ebpf.Kprobe, ebpf.AttachTraceUprobeMulti, ins)
		if err != nil {
			return err
		}
		return p.keep(executable.UprobeMulti(functions, program, &link.UprobeMultiOptions{PID: uint32(pid)}))
	}
	program, err := p.load(ebpf.Kprobe, ebpf.AttachNone, ins)
	for i := 0; err == nil && i < len(functions); i++ {
		err = p.keep(executable.Uprobe(functions[i], program, &link.UprobeOptions{PID: pid}))
	}
	return err
}
