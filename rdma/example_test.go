package rdma_test

import (
	"fmt"

	"github.com/penstock-go/penstock/rdma"
)

// This lists the machine's ports, and why any cannot be used. For a whole transfer between two GPU
// buffers, see examples/rdma-write.
func ExamplePorts() {
	ports, err := rdma.Ports()
	if err != nil {
		fmt.Println(err)
	}
	for _, port := range ports {
		fmt.Println(port.Name(), port.LinkLayer, port.Usable())
	}
}

func ExampleStatus() {
	fmt.Println(rdma.RetryExceeded)
	// Output: the peer did not answer (status 12): it has gone or closed the connection, the cable is cut, the GIDs cannot reach each other, or the network drops these packets (MTU, VLAN, UDP port 4791)
}
