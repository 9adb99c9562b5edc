package gpu_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/gpu"
)

// This copies bytes to the first GPU and back. On a machine with no GPU, the same code uses host memory.
func Example() {
	memory := gpu.Host
	if device, err := gpu.Open(0); err == nil {
		memory = device.Memory()
	}
	buffer, err := memory.Alloc(5)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = buffer.Free() }()

	back := make([]byte, buffer.Len())
	if err := gpu.Copy(buffer.Span(), gpu.WrapBytes([]byte("frame")).Span()); err != nil {
		log.Panic(err)
	}
	if err := gpu.Copy(gpu.WrapBytes(back).Span(), buffer.Span()); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s\n", back)
	// Output: frame
}

// The CPU can use host and pinned memory directly. For device memory, use [gpu.Copy] instead of Bytes.
func ExampleMemory_Alloc() {
	buffer, err := gpu.Host.Alloc(4)
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = buffer.Free() }()

	buffer.Span().Bytes()[0] = 7
	fmt.Println(buffer.Memory(), buffer.Memory().OnDevice(), buffer.Span().Bytes())
	// Output: host false [7 0 0 0]
}

// A span is a window on its buffer, so writing through it changes the buffer.
func ExampleBuffer_Span() {
	buffer := gpu.WrapBytes([]byte("head:......"))
	payload := buffer.Span().Slice(5, buffer.Len())
	if err := gpu.Copy(payload, gpu.WrapBytes([]byte("pixels")).Span()); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%d bytes at offset %d of %q\n", payload.Len(), payload.Offset(), buffer.Span().Bytes())
	// Output: 6 bytes at offset 5 of "head:pixels"
}

// The last block may have more threads than there are elements, so the kernel must check its index.
func ExampleCover() {
	grid := gpu.Cover(1000)
	fmt.Println(grid.Blocks[0], "blocks of", grid.Threads[0], "threads")
	// Output: 4 blocks of 256 threads
}

// This uploads samples, scales them with a kernel, and downloads them. It needs a GPU.
func ExampleStream() {
	// The output of nvcc -ptx for: extern "C" __global__ void scale(float *x, int n, float factor)
	var ptx string

	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	device, err := gpu.Open(0)
	check(err)
	module, err := device.LoadPTX(ptx)
	check(err)
	defer module.Close()
	scale, err := module.Kernel("scale")
	check(err)

	const n = 1000
	onHost, err := device.Pinned().Alloc(4 * n)
	check(err)
	defer func() { _ = onHost.Free() }()
	onGPU, err := device.Memory().Alloc(4 * n)
	check(err)
	defer func() { _ = onGPU.Free() }()
	stream, err := device.NewStream()
	check(err)
	defer stream.Close()

	// These three calls only enqueue their work. Sync waits for all of it.
	check(stream.Copy(onGPU.Span(), onHost.Span()))
	check(stream.Launch(scale, gpu.Cover(n), gpu.Pointer(onGPU.Span()), gpu.Int32(n), gpu.Float32(0.5)))
	check(stream.Copy(onHost.Span(), onGPU.Span()))
	check(stream.Sync(context.Background()))
}
