// Package verbstest is a mock of RDMA NICs and the network between them. Only tests import it.
//
// It rejects invalid calls with the errno or completion status that a NIC would give, and it runs
// requests asynchronously. The test also fails if it leaves objects open, or misuses verbs in a way
// that a NIC would only sometimes notice. Passing on the mock proves nothing about real hardware.
//
// fabric.go has the settings, and gpu.go connects the NICs to a GPU. The other files implement the verbs objects.
package verbstest

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// A Fabric is the installed driver: some NICs, and the network. Once a NIC is open, change
// fields of the fabric, its NICs and their ports only inside [Fabric.Do].
type Fabric struct {
	NICs []*NIC
	// RetryTimeout is how long a request is retried while it finds no peer or no posted receive.
	RetryTimeout time.Duration
	// ARPTimeout is how long Modify blocks when an ARP reply is lost. In Linux it is 1 s.
	ARPTimeout time.Duration
	// HoldWrites blocks RDMA writes, and the requests queued behind them.
	HoldWrites bool

	mu       sync.Mutex
	counts   Counts
	misuse   []string
	contexts []*device
	qps      map[uint32]*queuePair
	regions  map[uint32]*region // by local and by remote key
	serial   uint32
	gpu      *gpuMemory // empty until AttachGPU
}

// Counts holds a fabric's counters.
type Counts struct {
	Live
	RNR       int // requests that found no receive posted
	Doorbells int // calls of PostSend
	Requests  int
	Signalled int
	Inlined   int
	Relaxed   int // registrations with relaxed ordering
	Flushes   int // GPUDirect flushes
	PKeyReads int
}

// Live counts open objects.
type Live struct {
	Devices, PDs, MRs, CQs, QueuePairs int
	// Exposed is the number of bytes that some peer may write to.
	Exposed int
}

// A NIC is one NIC.
type NIC struct {
	Name      string
	Attr      verbs.DeviceAttr // its Ports field is ignored
	Ports     []*Port
	MaxInline int
	// InlineError is the error for a queue pair with more inline data. If it is 0, that is EINVAL. Broadcom's provider sets no
	// errno, which package verbs reports as EIO.
	InlineError syscall.Errno
	// OFED refuses the GIDs of other network namespaces, and hides their interfaces, as NVIDIA's kernel modules do.
	OFED bool

	NoDMABuf          bool // EOPNOTSUPP
	NoPeerMem         bool // EFAULT
	NoRelaxedOrdering bool // EINVAL
	// OnlyRelaxedOrdering refuses other registrations with EINVAL, as some mlx5 firmware does.
	OnlyRelaxedOrdering bool
	// BAR1 and HostLimit, unless 0, limit the registered bytes of GPU and of host memory. Beyond that: ENOMEM.
	// HostLimit stands for the locked-memory limit, so as in OFED it also counts GPU memory that is registered by peermem.
	BAR1, HostLimit int
	// Faults breaks the NIC's access to memory that was registered by a given method.
	Faults map[Method]Fault

	gpuBytes, hostBytes int
}

// A Method is a way to register memory.
type Method string

// The methods.
const (
	Host    Method = "host"
	PeerMem Method = "peermem"
	DMABuf  Method = "dmabuf"
)

// A Fault is what happens when the NIC accesses memory that it cannot reach.
type Fault int

// The faults.
const (
	// Silent completes with success, but writes are lost and reads give all ones.
	Silent Fault = iota + 1
	// Loud fails with a local protection error at the source, or a remote operation error at the target.
	Loud
)

// A Port is one port of a NIC.
type Port struct {
	Attr verbs.PortAttr
	GIDs []verbs.GID
	// PKeys is the start of the table of partition keys. If it is nil, the port is a full member of the default partition.
	PKeys []uint16
	// LostARPs is how many more of this port's steps to RTR fail with ETIMEDOUT, as they do when no ARP reply comes.
	LostARPs int
	// Ports reach each other if they are in the same Network, and by link-local addresses or
	// RoCE v1 only if they are in the same Segment too.
	Network, Segment int
	Cut              bool // no traffic passes, though the port stays active
}

// NewNIC returns a RoCE NIC with one active port, whose GID table is laid out as Linux would:
// v1 and v2 for a link-local address, then for each of addrs.
func NewNIC(name string, addrs ...string) *NIC {
	port := &Port{Attr: verbs.PortAttr{State: verbs.PortActive, Ethernet: true, MTU: 4096, MaxMessage: 1 << 30}}
	local := [16]byte{0xfe, 0x80}
	copy(local[8:], name[max(0, len(name)-8):])
	for _, addr := range append([]string{netip.AddrFrom16(local).String()}, addrs...) {
		for _, kind := range []verbs.GIDType{verbs.GIDRoCEv1, verbs.GIDRoCEv2} {
			port.GIDs = append(port.GIDs, GID(len(port.GIDs), kind, addr))
		}
	}
	return &NIC{Name: name, Ports: []*Port{port}, MaxInline: 220, Attr: verbs.DeviceAttr{MaxQPWR: 32768, MaxCQE: 1 << 22, NUMANode: -1}}
}

// NewInfiniBandNIC returns an InfiniBand NIC with one active port.
func NewInfiniBandNIC(name string, lid uint16) *NIC {
	nic := NewNIC(name)
	port := nic.Ports[0]
	port.Attr.Ethernet, port.Attr.LID = false, lid
	port.GIDs = []verbs.GID{{Type: verbs.GIDInfiniBand, Raw: [16]byte{0xfe, 0x80, 14: byte(lid >> 8), 15: byte(lid)}}}
	return nic
}

// GID returns an entry for a RoCE port's table.
func GID(index int, kind verbs.GIDType, addr string) verbs.GID {
	return verbs.GID{Index: index, Type: kind, Raw: netip.MustParseAddr(addr).As16(), Netdev: "test0"}
}

// Install replaces libibverbs with mock NICs until the test ends. Such tests cannot be parallel.
// Given none, it makes one RoCE NIC.
func Install(t testing.TB, nics ...*NIC) *Fabric {
	if len(nics) == 0 {
		nics = []*NIC{NewNIC("mock0", "192.0.2.1")}
	}
	f := &Fabric{NICs: nics, RetryTimeout: 50 * time.Millisecond, qps: map[uint32]*queuePair{}, regions: map[uint32]*region{}, serial: firstID, gpu: new(gpuMemory)}
	restore := verbs.Install(f)
	t.Cleanup(func() {
		restore()
		for _, text := range f.TakeMisuse() {
			t.Errorf("verbs misuse: %s", text)
		}
		if live := f.Counts().Live; live != (Live{}) {
			t.Errorf("verbs objects were left open: %+v", live)
		}
	})
	return f
}

// Do runs change with the fabric locked.
func (f *Fabric) Do(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	for _, qp := range f.qps {
		qp.work.Signal()
	}
}

// Counts returns the counters.
func (f *Fabric) Counts() Counts {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.counts
}

// TakeMisuse returns the misuse so far, which then no longer fails the test.
func (f *Fabric) TakeMisuse() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	misuse := f.misuse
	f.misuse = nil
	return misuse
}

// Paths returns the attributes with which the open queue pairs were connected.
func (f *Fabric) Paths() (paths []verbs.QPAttr) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, qp := range f.qps {
		if qp.state == verbs.StateRTS {
			paths = append(paths, qp.attr)
		}
	}
	return paths
}

// Raise delivers an asynchronous event to every context on the NIC.
func (f *Fabric) Raise(nic *NIC, event verbs.Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, d := range f.contexts {
		if d.nic == nic {
			d.raise(event)
		}
	}
}

// Remove takes a NIC away, as Linux does when it resets an mlx5 or unloads its driver. Its open contexts never work again.
func (f *Fabric) Remove(nic *NIC) { f.BeginRemoval(nic)() }

// BeginRemoval is the first half of Remove: calls on the NIC fail with EIO, but its queue pairs go on working until finish.
func (f *Fabric) BeginRemoval(nic *NIC) (finish func()) {
	var contexts []*device
	f.Do(func() {
		f.NICs = slices.DeleteFunc(slices.Clone(f.NICs), func(c *NIC) bool { return c == nic })
		for _, d := range f.contexts {
			if d.nic == nic && !d.removed {
				d.removed, contexts = true, append(contexts, d)
			}
		}
	})
	return func() {
		f.Do(func() {
			for _, d := range contexts {
				close(d.destroyed)
				d.raise(verbs.Event{Type: verbs.EventDeviceFatal})
			}
		})
	}
}

// Add adds a NIC, or brings back one that was removed.
func (f *Fabric) Add(nic *NIC) { f.Do(func() { f.NICs = append(f.NICs, nic) }) }

// misused records misuse, and returns the errno for it.
func (f *Fabric) misused(errno syscall.Errno, format string, args ...any) error {
	f.misuse = append(f.misuse, fmt.Sprintf(format, args...))
	return errno
}

// firstID is large, so that a test can search a text for a key.
const firstID = 7_310_000

// newID returns a key or queue pair number that has never been used, so that a stale one never works.
func (f *Fabric) newID() uint32 {
	f.serial++
	return f.serial
}

// Devices implements verbs.Driver.
func (f *Fabric) Devices() (names []string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, nic := range f.NICs {
		names = append(names, nic.Name)
	}
	return names, nil
}

// Open implements verbs.Driver.
func (f *Fabric) Open(name string) (verbs.Device, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	i := slices.IndexFunc(f.NICs, func(c *NIC) bool { return c.Name == name })
	if i < 0 {
		return nil, syscall.ENODEV
	}
	d := &device{nic: f.NICs[i], destroyed: make(chan struct{})}
	d.open(f, "device", &f.counts.Devices)
	d.context = d
	d.eventAdded.L = &f.mu
	f.contexts = append(f.contexts, d)
	return d, nil
}

// An object is the life cycle that all handles share. Its methods need the fabric's lock.
type object struct {
	f        *Fabric
	kind     string
	live     *int
	context  *device
	parents  []*object
	children int
	closed   bool
}

func (o *object) open(f *Fabric, kind string, live *int, parents ...*object) {
	*o = object{f: f, kind: kind, live: live, parents: parents}
	*live++
	for _, p := range parents {
		p.children++
		o.context = p.context
	}
}

// check reports the use of a closed handle, which could crash a real program.
func (o *object) check() error {
	if o.closed {
		return o.f.misused(syscall.EINVAL, "a %s was used after it was closed", o.kind)
	}
	return nil
}

// checkKernel is check for a call that enters the kernel.
func (o *object) checkKernel() error {
	if err := o.check(); err != nil {
		return err
	}
	return o.context.gone()
}

func (o *object) close() error {
	if err := o.check(); err != nil {
		return err
	}
	if o.children > 0 {
		return o.f.misused(syscall.EBUSY, "a %s was closed before %d objects that use it", o.kind, o.children)
	}
	o.closed = true
	*o.live--
	for _, p := range o.parents {
		p.children--
	}
	return nil
}
