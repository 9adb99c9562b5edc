package rdma_test

import (
	"context"
	"fmt"
	"log"

	"github.com/penstock-go/penstock/rdma"
)

// This example writes from one region into another, and notifies the receiver. Both ends are in one process here. Between two
// hosts, each creates one end, and they exchange the Endpoints and the Remote.
func Example() {
	defer useMockNIC()() // so that the example runs on any machine

	port := must(rdma.Open(""))
	defer port.Close() // which closes everything below too
	senderDomain, receiverDomain := must(port.NewDomain()), must(port.NewDomain())
	source, target := must(senderDomain.Alloc(4096, rdma.Source)), must(receiverDomain.Alloc(4096, rdma.Target))
	sender, receiver := must(senderDomain.NewConn(rdma.ConnConfig{})), must(receiverDomain.NewConn(rdma.ConnConfig{}))
	check(sender.Connect(receiver.Endpoint()))
	check(receiver.Connect(sender.Endpoint()))

	check(receiver.Expect(1)) // before the sender writes
	n := copy(source.Bytes(), "hello")
	check(sender.Write(1, rdma.Write{From: source, Len: n, To: target.Remote(), Notify: true, Imm: uint32(n)}))

	done := make([]rdma.Completion, 1)
	must(sender.Wait(context.Background(), done))
	fmt.Println("completed write", done[0].ID)
	must(receiver.Wait(context.Background(), done))
	fmt.Printf("received %q\n", target.Bytes()[:done[0].Imm])
	// Output:
	// completed write 1
	// received "hello"
}

// Small messages need no registered memory, because the connection copies them.
func ExampleConn_Send() {
	defer useMockNIC()() // so that the example runs on any machine

	port := must(rdma.Open(""))
	defer port.Close()
	domain, config := must(port.NewDomain()), rdma.ConnConfig{MaxCopy: 64, MaxReceive: 64}
	sender, receiver := must(domain.NewConn(config)), must(domain.NewConn(config))
	check(sender.Connect(receiver.Endpoint()))
	check(receiver.Connect(sender.Endpoint()))

	check(receiver.Expect(1))
	check(sender.Send(1, []byte("ping")))
	done := make([]rdma.Completion, 1)
	must(receiver.Wait(context.Background(), done))
	fmt.Printf("%s\n", done[0].Data)
	// Output: ping
}

// With a region at each end, only the NIC touches the message, so the regions may be on GPUs. examples/rdma-send shows that.
func ExampleConn_ReceiveInto() {
	defer useMockNIC()() // so that the example runs on any machine

	port := must(rdma.Open(""))
	defer port.Close()
	domain := must(port.NewDomain())
	source, inbox := must(domain.Alloc(4096, rdma.Source)), must(domain.Alloc(4096, rdma.Inbox))
	sender, receiver := must(domain.NewConn(rdma.ConnConfig{})), must(domain.NewConn(rdma.ConnConfig{DirectReceive: true}))
	check(sender.Connect(receiver.Endpoint()))
	check(receiver.Connect(sender.Endpoint()))

	check(receiver.ReceiveInto(1, rdma.Buffer{Region: inbox, Len: inbox.Len()})) // before the sender sends
	const tag = 7
	check(sender.SendFrom(1, rdma.Buffer{Region: source, Len: copy(source.Bytes(), "hello")}, tag))
	done := make([]rdma.Completion, 1)
	must(receiver.Wait(context.Background(), done))
	fmt.Printf("%s, with tag %d\n", inbox.Bytes()[:done[0].Len], done[0].Imm)
	// Output: hello, with tag 7
}

// This example lists the machine's ports, each with its best address, or with the reason why it cannot be used.
func ExamplePorts() {
	defer useMockNIC()() // so that the example runs on any machine

	for _, port := range must(rdma.Ports()) {
		if err := port.Usable(); err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println(port.Name(), port.LinkLayer, port.GIDs[0])
	}
	// Output: mlx5_0:1 Ethernet GID 3 (RoCE v2, 192.0.2.1)
}

func ExampleStatus() {
	fmt.Println(rdma.RetryExceeded)
	// Output: the peer did not answer (status 12): it has gone or closed the connection, the cable is cut, the GIDs cannot reach each other, or the network drops these packets (MTU, VLAN, UDP port 4791)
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
