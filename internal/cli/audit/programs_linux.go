//go:build amd64 || arm64

package audit

import (
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// The eBPF programs are short and specific to one process, so they are assembled here. That needs no compiler, and no BTF at
// run time. Each keeps its context in R6, and ends at the label "done".

// Offsets in a program's stack.
const (
	atScratch = -8
	atKey     = -32 // up to 24 bytes
	atValue   = -64 // up to 32 bytes
)

func pointTo(r asm.Register, offset int32) asm.Instructions {
	return asm.Instructions{asm.Mov.Reg(r, asm.RFP), asm.Add.Imm(r, offset)}
}

func labelled(label string, ins asm.Instructions) asm.Instructions {
	ins[0] = ins[0].WithSymbol(label)
	return ins
}

func program(parts ...asm.Instructions) asm.Instructions {
	return slices.Concat(asm.Instructions{asm.Mov.Reg(asm.R6, asm.R1)}, slices.Concat(parts...),
		asm.Instructions{asm.Mov.Imm(asm.R0, 0).WithSymbol("done"), asm.Return()})
}

// jumpUnlessTarget jumps to label unless the current thread belongs to the target. It compares PIDs in the target's own
// namespace, so either process may be in a container.
func jumpUnlessTarget(id identity, label string) asm.Instructions {
	return slices.Concat(pointTo(asm.R3, atScratch), asm.Instructions{
		asm.LoadImm(asm.R1, int64(id.device), asm.DWord),
		asm.LoadImm(asm.R2, int64(id.inode), asm.DWord),
		asm.Mov.Imm(asm.R4, 8),
		asm.FnGetNsCurrentPidTgid.Call(),
		asm.JNE.Imm(asm.R0, 0, label),
		asm.LoadMem(asm.R0, asm.RFP, atScratch+4, asm.Word),
		asm.JNE.Imm(asm.R0, int32(id.pid), label),
	})
}

// load reads memory at base + offset into a register. A failed read gives 0.
func load(read asm.BuiltinFunc, into, base asm.Register, offset int32, size asm.Size) asm.Instructions {
	return slices.Concat(asm.Instructions{asm.Mov.Reg(asm.R3, base), asm.Add.Imm(asm.R3, offset)}, pointTo(asm.R1, atScratch), asm.Instructions{
		asm.Mov.Imm(asm.R2, int32(size.Sizeof())),
		read.Call(),
		asm.LoadMem(into, asm.RFP, atScratch, size),
	})
}

// withKey calls a helper on a map and the key on the stack.
func withKey(helper asm.BuiltinFunc, m *ebpf.Map) asm.Instructions {
	return slices.Concat(asm.Instructions{asm.LoadMapPtr(asm.R1, m.FD())}, pointTo(asm.R2, atKey), asm.Instructions{helper.Call()})
}

func update(m *ebpf.Map, flags ebpf.MapUpdateFlags) asm.Instructions {
	return slices.Concat(pointTo(asm.R3, atValue), asm.Instructions{asm.Mov.Imm(asm.R4, int32(flags))}, withKey(asm.FnMapUpdateElem, m))
}

// count adds R9 to the first word of the key's value. A new entry is initialised from the stack, with that word zero. If the
// map is full, it increments lost instead.
func count(m, lost *ebpf.Map) asm.Instructions {
	return slices.Concat(
		labelled("count", withKey(asm.FnMapLookupElem, m)),
		asm.Instructions{asm.JNE.Imm(asm.R0, 0, "add"), asm.StoreMem(asm.RFP, atValue, asm.R0, asm.DWord)},
		update(m, ebpf.UpdateNoExist),
		withKey(asm.FnMapLookupElem, m),
		asm.Instructions{asm.JNE.Imm(asm.R0, 0, "add"), asm.LoadMapValue(asm.R0, lost.FD(), 0), asm.Mov.Imm(asm.R9, 1)},
		asm.Instructions{asm.StoreXAdd(asm.R0, asm.R9, asm.DWord).WithSymbol("add")},
	)
}

// A callKey is the key under which the bytes of system calls are counted.
type callKey struct{ FD, Out uint32 }

var (
	readCalls  = []int32{unix.SYS_READ, unix.SYS_PREAD64, unix.SYS_READV, unix.SYS_PREADV, unix.SYS_PREADV2, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_RECVMMSG}
	writeCalls = []int32{unix.SYS_WRITE, unix.SYS_PWRITE64, unix.SYS_WRITEV, unix.SYS_PWRITEV, unix.SYS_PWRITEV2, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG}
)

// onSyscallExit runs at sys_exit(regs, result), and counts the bytes by descriptor and direction.
func onSyscallExit(id identity, calls, lost *ebpf.Map) asm.Instructions {
	const mmsghdrSize, msgLen, maxMessages = 64, 56, 1024
	var which asm.Instructions
	for out, numbers := range [][]int32{readCalls, writeCalls} {
		which = append(which, asm.StoreImm(asm.RFP, atKey+4, int64(out), asm.Word))
		for _, n := range numbers {
			which = append(which, asm.JEq.Imm(asm.R8, n, "moved"))
		}
	}
	return program(
		asm.Instructions{asm.LoadMem(asm.R9, asm.R6, 8, asm.DWord), asm.JSLE.Imm(asm.R9, 0, "done")},
		jumpUnlessTarget(id, "done"),
		asm.Instructions{asm.LoadMem(asm.R7, asm.R6, 0, asm.DWord)},
		load(asm.FnProbeReadKernel, asm.R8, asm.R7, regsSyscall, asm.Word),
		which,
		asm.Instructions{asm.Ja.Label("done")},
		labelled("moved", load(asm.FnProbeReadKernel, asm.R0, asm.R7, regsFD, asm.Word)),
		asm.Instructions{
			asm.StoreMem(asm.RFP, atKey, asm.R0, asm.Word),
			asm.JEq.Imm(asm.R8, unix.SYS_RECVMMSG, "messages"),
			asm.JNE.Imm(asm.R8, unix.SYS_SENDMMSG, "count"),
		},
		// These two return a number of messages, whose lengths are in the caller's array.
		labelled("messages", load(asm.FnProbeReadKernel, asm.R7, asm.R7, int32(regsArgument[1]), asm.DWord)),
		asm.Instructions{asm.Mov.Reg(asm.R6, asm.R9), asm.Mov.Imm(asm.R8, 0), asm.Mov.Imm(asm.R9, 0)},
		labelled("next", load(asm.FnProbeReadUser, asm.R0, asm.R7, msgLen, asm.Word)),
		asm.Instructions{
			asm.Add.Reg(asm.R9, asm.R0),
			asm.Add.Imm(asm.R7, mmsghdrSize),
			asm.Add.Imm(asm.R8, 1),
			asm.JGE.Imm(asm.R8, maxMessages, "count"),
			asm.JLT.Reg(asm.R8, asm.R6, "next"),
		},
		count(calls, lost),
	)
}

// A shape is the form of a CUDA copy function's arguments.
type shape uint64

const (
	linear  shape = iota // (to, from, bytes)
	plane                // a CUDA_MEMCPY2D
	volume               // a CUDA_MEMCPY3D
	unsized              // any other: its calls are counted instead
)

// A copyKey is the key under which CUDA copies are counted. Its addresses are in units of 2 MiB. Device memory is mapped in
// such units, so one address shows whether the whole unit is device memory. The copyValue keeps that address.
type (
	copyKey struct {
		Shape    shape
		To, From uint64
	}
	copyValue struct{ Bytes, To, From uint64 }
)

// onDevice stands for the address of a CUDA array, which has none.
const onDevice = 1

// onCopy runs at the entry of a copy function.
func onCopy(id identity, s shape, copies, lost *ebpf.Map) asm.Instructions {
	const window = 21
	// Each case leaves the destination in R7, the source in R8 and the size in R9.
	var arguments asm.Instructions
	switch s {
	case linear:
		for i, r := range []asm.Register{asm.R7, asm.R8, asm.R9} {
			arguments = append(arguments, asm.LoadMem(r, asm.R6, regsArgument[i], asm.DWord))
		}
	case plane:
		arguments = loadCopyStruct(16, 72, 112, 120)
	case volume:
		arguments = loadCopyStruct(32, 120, 176, 184, 192)
	case unsized:
		arguments = asm.Instructions{asm.Mov.Imm(asm.R7, 0), asm.Mov.Imm(asm.R8, 0), asm.Mov.Imm(asm.R9, 1)}
	}
	return program(jumpUnlessTarget(id, "done"), arguments, asm.Instructions{
		asm.StoreMem(asm.RFP, atValue+8, asm.R7, asm.DWord),
		asm.StoreMem(asm.RFP, atValue+16, asm.R8, asm.DWord),
		asm.RSh.Imm(asm.R7, window),
		asm.RSh.Imm(asm.R8, window),
		asm.Mov.Imm(asm.R0, int32(s)),
		asm.StoreMem(asm.RFP, atKey, asm.R0, asm.DWord),
		asm.StoreMem(asm.RFP, atKey+8, asm.R7, asm.DWord),
		asm.StoreMem(asm.RFP, atKey+16, asm.R8, asm.DWord),
	}, count(copies, lost))
}

// loadCopyStruct reads the CUDA_MEMCPY2D or CUDA_MEMCPY3D in the first argument. It takes the offsets of the source's and the
// destination's memory type, and of the extents. A host and a device address follow each memory type.
func loadCopyStruct(from, to int32, extents ...int32) asm.Instructions {
	const hostType, arrayType = 1, 3
	ins := asm.Instructions{asm.LoadMem(asm.R6, asm.R6, regsArgument[0], asm.DWord)}
	for _, end := range []struct {
		r     asm.Register
		at    int32
		label string
	}{{asm.R7, to, "to"}, {asm.R8, from, "from"}} {
		ins = slices.Concat(ins,
			load(asm.FnProbeReadUser, asm.R0, asm.R6, end.at, asm.Word),
			asm.Instructions{
				asm.Mov.Imm(end.r, onDevice),
				asm.JEq.Imm(asm.R0, arrayType, end.label+"_known"),
				asm.Mov.Reg(end.r, asm.R6),
				asm.JEq.Imm(asm.R0, hostType, end.label),
				asm.Add.Imm(end.r, 8),
			},
			labelled(end.label, load(asm.FnProbeReadUser, end.r, end.r, end.at+8, asm.DWord)),
			asm.Instructions{asm.Mov.Imm(asm.R9, 1).WithSymbol(end.label + "_known")},
		)
	}
	for _, at := range extents {
		ins = append(append(ins, load(asm.FnProbeReadUser, asm.R0, asm.R6, at, asm.DWord)...), asm.Mul.Reg(asm.R9, asm.R0))
	}
	return ins
}

// The scheduler programs record when each of the target's threads became runnable: when it left a CPU, or when it was woken if
// it then slept. The key is the address of the task struct.

func taskKey(argument int16) asm.Instructions {
	return asm.Instructions{asm.LoadMem(asm.R0, asm.R6, 8*argument, asm.DWord), asm.StoreMem(asm.RFP, atKey, asm.R0, asm.DWord)}
}

// onWakeup runs at sched_wakeup(task).
func onWakeup(since *ebpf.Map) asm.Instructions {
	return program(taskKey(0), withKey(asm.FnMapLookupElem, since), asm.Instructions{
		asm.JEq.Imm(asm.R0, 0, "done"),
		asm.Mov.Reg(asm.R7, asm.R0),
		asm.FnKtimeGetNs.Call(),
		asm.StoreMem(asm.R7, 0, asm.R0, asm.DWord),
	})
}

// onNewTask runs at sched_wakeup_new(task). The new task may reuse the address of a thread that has ended.
func onNewTask(since *ebpf.Map) asm.Instructions {
	return program(taskKey(0), withKey(asm.FnMapDeleteElem, since))
}

// onSwitch runs at sched_switch(preempt, previous, next), as the previous task.
func onSwitch(id identity, since, histogram *ebpf.Map) asm.Instructions {
	// A binary search sets R8 to log2(R7).
	var log2 asm.Instructions
	for _, bits := range []int32{32, 16, 8, 4, 2, 1} {
		skip := asm.Instruction{OpCode: asm.JEq.Op(asm.ImmSource), Dst: asm.R1, Offset: 2} // if R1 is 0
		log2 = append(log2, asm.Mov.Reg(asm.R1, asm.R7), asm.RSh.Imm(asm.R1, bits), skip, asm.Mov.Reg(asm.R7, asm.R1), asm.Add.Imm(asm.R8, bits))
	}
	return program(
		jumpUnlessTarget(id, "next"), taskKey(1),
		asm.Instructions{asm.FnKtimeGetNs.Call(), asm.StoreMem(asm.RFP, atValue, asm.R0, asm.DWord)}, update(since, ebpf.UpdateAny),
		labelled("next", taskKey(2)), withKey(asm.FnMapLookupElem, since),
		asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "done"),
			asm.LoadMem(asm.R8, asm.R0, 0, asm.DWord),
			asm.FnKtimeGetNs.Call(),
			asm.Mov.Reg(asm.R7, asm.R0),
			asm.Sub.Reg(asm.R7, asm.R8),
			asm.JSLT.Imm(asm.R7, 0, "done"),
			asm.StoreImm(asm.RFP, atKey, 0, asm.Word),
		},
		withKey(asm.FnMapLookupElem, histogram),
		asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "done"),
			asm.StoreXAdd(asm.R0, asm.R7, asm.DWord),
			asm.LoadMem(asm.R1, asm.R0, 8, asm.DWord),
			asm.JGE.Reg(asm.R1, asm.R7, "bucket"),
			asm.StoreMem(asm.R0, 8, asm.R7, asm.DWord),
			asm.Mov.Imm(asm.R8, 0).WithSymbol("bucket"),
		},
		log2,
		asm.Instructions{
			asm.JGE.Imm(asm.R8, delayBuckets, "done"),
			asm.LSh.Imm(asm.R8, 3),
			asm.Add.Reg(asm.R0, asm.R8),
			asm.Mov.Imm(asm.R1, 1),
			asm.AddAtomic.Mem(asm.R0, asm.R1, asm.DWord, 16),
		},
	)
}
