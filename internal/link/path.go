package link

import (
	"fmt"

	"github.com/penstock-go/penstock/gpu"
)

// The names of the links.
const (
	Local = "local"
	RDMA  = "rdma"
	TCP   = "tcp"
)

// The modes, which say how a link reaches one end's ring.
const (
	Host    = "host"    // the ring is in host memory
	IPC     = "ipc"     // GPU memory, copied to or from directly on one host
	DMABuf  = "dmabuf"  // GPU memory, registered with the NIC as a dma-buf
	PeerMem = "peermem" // GPU memory, registered through the peer-memory module
	Staged  = "staged"  // GPU memory, copied through pinned host memory
)

// Direct is the Options.RDMAMode that allows DMABuf and PeerMem.
const Direct = "direct"

// A Path says which link a connection uses, and in which mode at each end.
type Path struct {
	Link     string `json:"link"`
	Producer string `json:"producer"`
	Consumer string `json:"consumer"`
	// Shared is true if the consumer reads the producer's ring in place.
	Shared bool `json:"shared,omitempty"`
	// Encrypted is true if a tcp link uses TLS.
	Encrypted bool `json:"encrypted"`
	// The NIC ports of an rdma link, as "NAME:PORT".
	ProducerNIC string `json:"producer_card,omitempty"`
	ConsumerNIC string `json:"consumer_card,omitempty"`
	// Why gives details for the user, such as the NICs in use, or the reason why an end is staged.
	Why string `json:"why"`
	// Detour says that the link may have a better route, which is out of service.
	Detour bool `json:"-"`
}

// ZeroCopy reports whether no CPU and no staging buffer touches the payload between the rings.
func (p Path) ZeroCopy() bool {
	switch p.Link {
	case RDMA:
		return p.Producer != Staged && p.Consumer != Staged
	case Local:
		return p.Shared || p.Producer == IPC && p.Consumer == IPC
	}
	return false
}

func (p Path) String() string { return fmt.Sprintf("%s (%s to %s)", p.Link, p.Producer, p.Consumer) }

// Mode returns Host for host memory, and onDevice for GPU memory.
func Mode(m gpu.Memory, onDevice string) string {
	if m.OnDevice() {
		return onDevice
	}
	return Host
}
