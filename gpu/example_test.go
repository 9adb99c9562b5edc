package gpu_test

import (
	"fmt"
	"log"

	"github.com/penstock-go/penstock/gpu"
)

// Bytes go to the first GPU and back. Where there is none, the same code runs on host memory.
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
