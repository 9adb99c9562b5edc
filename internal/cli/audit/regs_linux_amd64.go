package audit

// Offsets into struct pt_regs.
const (
	regsSyscall = 120 // orig_ax
	regsFD      = 112 // di: a system call's first argument, as it is at its exit
)

// regsArgument has a function's first arguments. The second is a system call's too.
var regsArgument = [...]int16{112, 104, 96} // di, si, dx
