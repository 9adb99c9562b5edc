// Command rdma-write writes from one GPU buffer into another through an RDMA NIC, and checks the bytes. Without a GPU it uses
// host memory.
//
// Both ends are in this process. Between two hosts the code is the same: each host creates one end, and they exchange their
// Endpoints and the target's Remote, which encode as JSON.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/rdma"
)

const size = 8 << 20

var name = flag.String("device", "", "the RDMA port, such as mlx5_0:1 (default: the first that is usable)")

func main() {
	flag.Parse()
	log.SetFlags(0)

	memory := gpu.Host
	if device, err := gpu.Open(0); err == nil {
		memory = device.Memory()
	} else {
		log.Printf("using host memory: %v", err)
	}
	source, target := must(memory.Alloc(size)), must(memory.Alloc(size))
	want, got := make([]byte, size), make([]byte, size)
	rand.Read(want)
	check(gpu.Copy(source.Span(), gpu.WrapBytes(want).Span()))

	port := must(rdma.Open(*name))
	sender, from := newEnd(port, source, rdma.Source)
	receiver, to := newEnd(port, target, rdma.Target)
	check(sender.Connect(receiver.Endpoint()))
	check(receiver.Connect(sender.Endpoint()))

	check(receiver.Expect(1)) // before the sender may write
	check(sender.Write(1, rdma.Write{From: from, Len: size, To: to.Remote(), Notify: true, Imm: 42}))
	done := make([]rdma.Completion, 1)
	must(sender.Wait(context.Background(), done)) // if the write failed, the error lists the usual causes
	must(receiver.Wait(context.Background(), done))
	if memory.OnDevice() {
		check(memory.Device().FlushRemoteWrites())
	}

	check(gpu.Copy(gpu.WrapBytes(got).Span(), target.Span()))
	if !bytes.Equal(got, want) {
		log.Fatal("the write completed, but its bytes did not arrive: look at ACS and the IOMMU")
	}
	fmt.Printf("wrote %d bytes of %v memory through %s, with immediate %d\n", size, memory, port.Name(), done[0].Imm)
	check(errors.Join(port.Close(), source.Free(), target.Free())) // deregister the memory before freeing it
}

// newEnd creates a connection and registers a buffer, in a new protection domain.
func newEnd(port *rdma.Port, buffer *gpu.Buffer, use rdma.Use) (*rdma.Conn, *rdma.Region) {
	domain, addr := must(port.NewDomain()), buffer.Span().Addr()
	conn := must(domain.NewConn(rdma.ConnConfig{}))
	if !buffer.Memory().OnDevice() {
		return conn, must(domain.Register(addr, size, use))
	}
	file, offset, err := buffer.ExportDMABuf()
	if err == nil {
		defer file.Close()
		var region *rdma.Region
		if region, err = domain.RegisterDMABuf(file, offset, addr, size, use); err == nil {
			return conn, region
		}
	}
	log.Printf("trying peermem: %v", err)
	return conn, must(domain.RegisterPeer(addr, size, use))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
