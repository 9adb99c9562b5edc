package audit

// Offsets into struct pt_regs.
const (
	regsSyscall = 120 // orig_ax
	regsFD      = 112 // di: a system call's first argument, still valid at its exit
)

// regsArgument holds the offsets of a function's first arguments. A system call's second argument is at the same offset.
var regsArgument = [...]int16{112, 104, 96} // di, si, dx
