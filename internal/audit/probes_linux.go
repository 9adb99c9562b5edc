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

// close detaches all at once, as each uprobe takes the kernel a good while.
func (p *probes) close() {
	var all sync.WaitGroup
	for _, c := range p.open {
		all.Go(func() { c.Close() })
	}
	all.Wait()
}

func (p *probes) load(kind ebpf.ProgramType, ins asm.Instructions) (*ebpf.Program, error) {
	// The kernel lets only a program under a licence that is compatible with its own read a call's arguments.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "penstock_audit", Type: kind, Instructions: ins, License: "Dual BSD/GPL"})
	if err == nil {
		p.open = append(p.open, program)
	}
	return program, err
}

func (p *probes) trace(tracepoint string, ins asm.Instructions) error {
	program, err := p.load(ebpf.RawTracepoint, ins)
	if err == nil {
		var l link.Link
		if l, err = link.AttachRawTracepoint(link.RawTracepointOptions{Name: tracepoint, Program: program}); err == nil {
			p.open = append(p.open, l)
			return nil
		}
	}
	return fmt.Errorf("attach to the tracepoint %s: %w", tracepoint, err)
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
	programs, attached := map[shape]*ebpf.Program{}, map[uint64]bool{}
	for _, symbol := range symbols {
		for _, f := range copyFunctions {
			if symbol.Value == 0 || attached[symbol.Value] || !f.name.MatchString(symbol.Name) { // two names may be one function
				continue
			}
			if programs[f.shape] == nil {
				if programs[f.shape], err = p.load(ebpf.Kprobe, onCopy(id, f.shape, p.copies, p.lost)); err != nil {
					return err
				}
			}
			l, err := executable.Uprobe(symbol.Name, programs[f.shape], &link.UprobeOptions{PID: pid})
			if err != nil {
				return fmt.Errorf("uprobe on %s: %w", symbol.Name, err)
			}
			p.open, attached[symbol.Value] = append(p.open, l), true
		}
	}
	if len(attached) == 0 {
		return errors.New("the library exports no copy function")
	}
	return nil
}
