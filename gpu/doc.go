// Package gpu lets Go programs use NVIDIA GPUs: their memory, streams, events and kernels.
//
// It loads the CUDA driver at run time, so a program builds without CUDA. On a machine with no GPU,
// [Open] fails with [ErrUnavailable], and [Host] memory still works.
//
//   - A [Memory] is a place to allocate from: the host, pinned host memory, or a GPU.
//   - A [Buffer] is one allocation, and a [Span] is a range of bytes in it. [Copy] copies between any two spans.
//   - A [Stream] runs copies and [Kernel] launches in order, while the program goes on.
//   - An [Event] marks a point in a stream. A goroutine or another stream can wait for it.
//
// All work runs in the device's primary context, which the CUDA runtime and PyTorch also use. Any
// goroutine may make any call. Waiting for the GPU blocks only the goroutine, not its thread.
package gpu
