package gpu_test

import (
	"context"
	"errors"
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
	fmt.Printf("%v %v %v\n", buffer.Memory(), buffer.Memory().OnDevice(), buffer.Span().Bytes())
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

// This runs a kernel and copies its result to the host. On a machine with no GPU it does nothing.
func ExampleStream() {
	// This is the PTX of: extern "C" __global__ void store(int *out, int value) { *out = value; }
	const ptx = `.version 6.3
.target sm_60
.address_size 64
.visible .entry store(.param .u64 out, .param .u32 value) {
	.reg .b64 %address;
	.reg .b32 %word;
	ld.param.u64 %address, [out];
	ld.param.u32 %word, [value];
	st.u32 [%address], %word;
	ret;
}`
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	device, err := gpu.Open(0)
	if errors.Is(err, gpu.ErrUnavailable) {
		return
	}
	check(err)
	module, err := device.LoadPTX(ptx)
	check(err)
	defer module.Close()
	store, err := module.Kernel("store")
	check(err)

	onGPU, err := device.Memory().Alloc(4)
	check(err)
	defer func() { _ = onGPU.Free() }()
	onHost, err := device.Pinned().Alloc(4)
	check(err)
	defer func() { _ = onHost.Free() }()
	stream, err := device.NewStream()
	check(err)
	defer stream.Close()

	// Launch and Copy only enqueue their work. Sync waits for both.
	check(stream.Launch(store, gpu.Grid{}, gpu.Pointer(onGPU.Span()), gpu.Int32(42)))
	check(stream.Copy(onHost.Span(), onGPU.Span()))
	check(stream.Sync(context.Background()))
	if got := onHost.Span().Bytes()[0]; got != 42 {
		log.Panicf("the kernel stored %d", got)
	}
	// Output:
}
