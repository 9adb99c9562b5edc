package rdma

import (
	"fmt"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A PKey is an InfiniBand partition key. Its low 15 bits name a partition, and its top bit says that a port is a full member
// of it. Two ports reach each other only within one partition, and only if at least one is a full member.
type PKey uint16

const (
	fullMember  PKey = 0x8000
	defaultPKey PKey = 0xffff // the only key on Ethernet
)

// String returns, for example, "0x8001".
func (k PKey) String() string { return fmt.Sprintf("0x%04x", uint16(k)) }

// Reaches reports whether ports with these two keys can be connected.
func (k PKey) Reaches(peer PKey) bool {
	return k.partition() != 0 && k.partition() == peer.partition() && (k|peer)&fullMember != 0
}

func (k PKey) partition() PKey { return k &^ fullMember }

// A pkeyTable reads a port's table of partition keys. Each entry is a call to the NIC's firmware, and a table has 128 or
// more, so it reads no further than it must.
type pkeyTable struct {
	device verbs.Device
	port   int
	attr   verbs.PortAttr
}

// all yields the entries in use, with their indices. It skips any that cannot be read.
func (t pkeyTable) all(yield func(int, PKey) bool) {
	if t.attr.Ethernet {
		yield(0, defaultPKey)
		return
	}
	for i := range t.attr.PKeys {
		if key, err := t.device.PKey(t.port, i); err == nil && PKey(key).partition() != 0 && !yield(i, PKey(key)) {
			return
		}
	}
}

// find returns the first full-member key of want's partition, or else the first limited one. If want is 0, any partition
// will do. The key is 0 if there is none.
func (t pkeyTable) find(want PKey) (index int, key PKey) {
	for i, k := range t.all {
		switch {
		case want != 0 && k.partition() != want.partition():
		case k&fullMember != 0:
			return i, k
		case key == 0:
			index, key = i, k
		}
	}
	return index, key
}

func (t pkeyTable) list() (keys []PKey) {
	for _, k := range t.all {
		keys = append(keys, k)
	}
	return keys
}

// missing explains why find found nothing on the named port.
func (t pkeyTable) missing(port string, want PKey) error {
	keys := t.list()
	switch {
	case t.attr.Ethernet:
		return fmt.Errorf("rdma: port %s has no partition key %v: it is on Ethernet, and only InfiniBand has partitions", port, want)
	case keys == nil:
		return fmt.Errorf("rdma: port %s has no partition key: add it to a partition, in the subnet manager", port)
	}
	return fmt.Errorf("rdma: port %s has no partition key %v: use one of %v, or add the port to that partition, in the subnet manager", port, want, keys)
}

// PKeys returns the port's partition keys, in the order of its table. On Ethernet there is only 0xffff. It is too slow to
// call for each connection.
func (p *Port) PKeys() (keys []PKey, err error) {
	err = p.domains.whileOpen(func() error {
		attr, err := p.nic.device.Port(p.number)
		if err == nil {
			keys = pkeyTable{p.nic.device, p.number, attr}.list()
		}
		return wrap("query port "+p.Name(), err)
	})
	return keys, err
}
