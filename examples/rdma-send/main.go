// Command rdma-send sends tagged messages from one GPU buffer into another through an RDMA NIC, and checks the bytes. Without a
// GPU it uses host memory.
//
// Both ends are in this process. Between two hosts the code is the same: each host creates one end, and they exchange their
// Endpoints, which encode as JSON. Unlike with a write, the sender learns nothing about the receiver's memory.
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

const slot = 1 << 20 // each message has a slot at both ends

// lengths has short messages too, because those are the ones that a NIC's library would like to copy with the CPU.
var lengths = []int{1, 32, 64, 65, 4096, slot}

var name = flag.String("device", "", "the RDMA port, such as mlx5_0:1 (default: the first that is usable)")

func main() {
	flag.Parse()
	log.SetFlags(0)

	memory, receiving := gpu.Host, rdma.ConnConfig{DirectReceive: true}
	if device, err := gpu.Open(0); err == nil {
		memory, receiving.Flush = device.Memory(), device.FlushRemoteWrites
	} else {
		log.Printf("using host memory: %v", err)
	}
	size := len(lengths) * slot
	source, inbox := must(memory.Alloc(size)), must(memory.Alloc(size))
	want := make([]byte, size)
	rand.Read(want)
	check(gpu.Copy(source.Span(), gpu.WrapBytes(want).Span())) // this waits: the NIC knows nothing of CUDA streams

	port := must(rdma.Open(*name))
	sender, from := newEnd(port, rdma.ConnConfig{}, source, rdma.Source)
	receiver, into := newEnd(port, receiving, inbox, rdma.Inbox)
	check(sender.Connect(receiver.Endpoint()))
	check(receiver.Connect(sender.Endpoint()))

	for i := range lengths { // before the sender may send
		check(receiver.ReceiveInto(uint64(i), rdma.Buffer{Region: into, Offset: i * slot, Len: slot}))
	}
	for i, n := range lengths {
		check(sender.SendFrom(uint64(i), rdma.Buffer{Region: from, Offset: i * slot, Len: n}, uint32(100+i)))
	}

	done := make([]rdma.Completion, 1)
	for _, n := range lengths {
		must(sender.Wait(context.Background(), done)) // if the send failed, the error lists the usual causes
		must(receiver.Wait(context.Background(), done))
		at, got := int(done[0].ID)*slot, make([]byte, done[0].Len)
		check(gpu.Copy(gpu.WrapBytes(got).Span(), inbox.Span().Slice(at, at+len(got))))
		if !bytes.Equal(got, want[at:at+n]) {
			log.Fatal("the receive completed, but its bytes did not arrive: look at ACS and the IOMMU")
		}
		fmt.Printf("received %d bytes in %v memory through %s, with tag %d\n", len(got), memory, port.Name(), done[0].Imm)
	}
	check(errors.Join(port.Close(), source.Free(), inbox.Free())) // deregister the memory before freeing it
}

// newEnd creates a connection and registers a buffer, in a new protection domain.
func newEnd(port *rdma.Port, config rdma.ConnConfig, buffer *gpu.Buffer, use rdma.Use) (*rdma.Conn, *rdma.Region) {
	domain, addr, size := must(port.NewDomain()), buffer.Span().Addr(), buffer.Len()
	conn := must(domain.NewConn(config))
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
