package audit

// Offsets into struct pt_regs.
const (
	regsSyscall = 280 // syscallno
	regsFD      = 272 // orig_x0: a system call's first argument, as it is at its exit
)

// regsArgument has a function's first arguments. The second is a system call's too.
var regsArgument = [...]int16{0, 8, 16} // x0, x1, x2
