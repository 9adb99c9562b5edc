package audit

// Offsets into struct pt_regs.
const (
	regsSyscall = 280 // syscallno
	regsFD      = 272 // orig_x0: a system call's first argument, still valid at its exit
)

// regsArgument holds the offsets of a function's first arguments. A system call's second argument is at the same offset.
var regsArgument = [...]int16{0, 8, 16} // x0, x1, x2
