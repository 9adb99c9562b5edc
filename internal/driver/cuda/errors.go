package cuda

import (
	"errors"
	"fmt"
	"slices"
)

// The values of CUresult that callers tell apart.
const (
	OutOfMemory  = 2
	NotSupported = 801
)

var (
	// ErrSticky matches the errors after which every call on the context fails.
	ErrSticky = errors.New("the GPU has failed for this process")
	// ErrKernel matches the sticky errors that a kernel may have caused.
	ErrKernel = errors.New("a kernel faulted")
)

// An Error is a failed driver call.
type Error struct {
	Call string
	Code int
	Text string
}

func (e *Error) Error() string {
	text := fmt.Sprintf("%s: %s (CUDA error %d)", e.Call, e.Text, e.Code)
	if e.sticky() {
		text += ": restart the process to use the GPU again"
	}
	return text
}

// Is matches [ErrSticky] and [ErrKernel].
func (e *Error) Is(target error) bool {
	return target == ErrSticky && e.sticky() || target == ErrKernel && slices.Contains(kernelFaults, e.Code)
}

// kernelFaults lists the sticky errors that a kernel may have caused.
var kernelFaults = []int{
	226, // CONTAINED, as after a bad access to a peer's memory
	700, // ILLEGAL_ADDRESS
	702, // LAUNCH_TIMEOUT
	710, // ASSERT
	714, // HARDWARE_STACK_ERROR
	715, // ILLEGAL_INSTRUCTION
	716, // MISALIGNED_ADDRESS
	717, // INVALID_ADDRESS_SPACE
	718, // INVALID_PC
	719, // LAUNCH_FAILED
	721, // TENSOR_MEMORY_LEAK
}

func (e *Error) sticky() bool {
	switch e.Code {
	case 4, // DEINITIALIZED
		214, // ECC_UNCORRECTABLE
		220, // NVLINK_UNCORRECTABLE
		709, // CONTEXT_IS_DESTROYED
		810, // MPS_CLIENT_TERMINATED
		911: // EXTERNAL_DEVICE
		return true
	case 999: // UNKNOWN. From cuEventQuery it means that enqueued work failed. Other calls may have a fallback.
		return e.Call == "cuEventQuery"
	}
	return slices.Contains(kernelFaults, e.Code)
}
