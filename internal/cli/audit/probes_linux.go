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

// probes holds the eBPF maps, programs and links. None is pinned, so the kernel removes them when this process exits.
type probes struct {
	calls, copies, lost, runnableSince, histogram *ebpf.Map
	closers                                       []io.Closer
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
		{&p.runnableSince, ebpf.Hash, uint64(0), uint64(0), 1 << 14},
		{&p.histogram, ebpf.PerCPUArray, uint32(0), delayHistogram{}, 1},
	} {
		made, err := ebpf.NewMap(&ebpf.MapSpec{Type: m.kind, KeySize: uint32(binary.Size(m.key)), ValueSize: uint32(binary.Size(m.value)), MaxEntries: m.entries})
		if err != nil {
			p.close()
			return nil, fmt.Errorf("create an eBPF map: %w", err)
		}
		*m.into, p.closers = made, append(p.closers, made)
	}
	return p, nil
}

// close detaches all links in parallel, because each takes the kernel a long time.
func (p *probes) close() {
	var all sync.WaitGroup
	for _, c := range p.closers {
		all.Go(func() { c.Close() })
	}
	all.Wait()
}

func (p *probes) load(kind ebpf.ProgramType, attach ebpf.AttachType, ins asm.Instructions) (*ebpf.Program, error) {
	// Only programs with a GPL-compatible licence may read a call's arguments.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "penstock_audit", Type: kind, AttachType: attach, Instructions: ins, License: "Dual BSD/GPL"})
	if err == nil {
		p.closers = append(p.closers, program)
	}
	return program, err
}

func (p *probes) addLink(l link.Link, err error) error {
	if err == nil {
		p.closers = append(p.closers, l)
	}
	return err
}

func (p *probes) trace(tracepoint string, ins asm.Instructions) error {
	program, err := p.load(ebpf.RawTracepoint, ebpf.AttachNone, ins)
	if err == nil {
		err = p.addLink(link.AttachRawTracepoint(link.RawTracepointOptions{Name: tracepoint, Program: program}))
	}
	if err != nil {
		return fmt.Errorf("attach to the tracepoint %s: %w", tracepoint, err)
	}
	return nil
}

func (p *probes) watchScheduler(id identity) error {
	// Attach sched_switch last: it starts timing a thread, and would overstate waits if wake-ups were not yet seen.
	if err := errors.Join(p.trace("sched_wakeup", onWakeup(p.runnableSince)), p.trace("sched_wakeup_new", onNewTask(p.runnableSince))); err != nil {
		return err
	}
	return p.trace("sched_switch", onSwitch(id, p.runnableSince, p.histogram))
}

// copyFunctions classifies the CUDA driver's exported copy functions. Where a _v2 name exists, the plain name is the 32-bit
// call of CUDA 3.1, and is ignored. So are peer-to-peer copies, which never touch the host.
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

// multiUprobes reports whether one link can carry many uprobes. Without that, detaching about forty takes seconds. Linux has it
// from 6.6, but before 6.10 such a link may fire only on the main thread.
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
		return p.addLink(executable.UprobeMulti(functions, program, &link.UprobeMultiOptions{PID: uint32(pid)}))
	}
	program, err := p.load(ebpf.Kprobe, ebpf.AttachNone, ins)
	for i := 0; err == nil && i < len(functions); i++ {
		err = p.addLink(executable.Uprobe(functions[i], program, &link.UprobeOptions{PID: pid}))
	}
	return err
}
