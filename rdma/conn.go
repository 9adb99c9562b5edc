package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/penstock-go/penstock/internal/driver/verbs"
)

// ConnConfig sets up one end of a connection. Its zero value works.
type ConnConfig struct {
	// SendDepth is the number of requests in flight: one for each message and each Write, more for
	// a Write that is longer than the port's MaxMessage. The default is 128.
	SendDepth int
	// RecvDepth is the number of arrivals that may be expected at once. The default is 128.
	RecvDepth int
	// MaxCopy is the longest [Write.Data] or message that this end sends, up to 64 KiB.
	MaxCopy int
	// MaxReceive is the longest message that this end takes, up to 64 KiB. With 0 it takes only immediates.
	MaxReceive int
	// GID is this end's address, from the port's [PortInfo]. The default is the best.
	GID GID
	// TrafficClass is the IP header's byte of that name: DSCP × 4 + ECN. It must select the site's lossless queue.
	TrafficClass uint8
	// Timeout is about how long a request waits for a silent peer, over seven tries, before it fails
	// with [RetryExceeded]. It is rounded up by less than a factor of two. The default is 1.8 s.
	// A side that only receives never learns that its peer has gone.
	Timeout time.Duration
	// BusyPoll makes Wait spin instead of sleeping, which saves a wake-up and costs a core. It is
	// ignored where the process has only one.
	BusyPoll bool
}

const (
	maxCopyLimit = 64 << 10
	// maxInline bounds what goes inside a request; beyond it, larger queue entries cost more than
	// the DMA that they save.
	maxInline = 256
	// To Soft-RoCE a count of 7 means for ever, as it does to every NIC for the receiver-not-ready count.
	retries = 6
	// rnrTimer is the code for 82 ms, the pause before each retry when no receive is posted.
	rnrTimer = 26
)

// An Endpoint is what a peer needs in order to connect to this end. Treat it as opaque.
type Endpoint struct {
	GID        GID    `json:"gid"`
	LID        uint16 `json:"lid,omitempty"`
	QPN        uint32 `json:"qpn"`
	PSN        uint32 `json:"psn"`
	MTU        int    `json:"mtu"`
	MaxMessage int64  `json:"max_message"`
}

// A Conn is one end of a reliable connection: a queue pair with its own completion queue.
// Its requests take effect in the order in which they were posted. The first failure ends it, and
// from then on every call returns that error.
type Conn struct {
	domain   *Domain
	config   ConnConfig
	local    Endpoint
	needsGRH bool
	cq       verbs.CQ
	qp       verbs.QP

	// One registered buffer has a cell for every entry of the send queue, then for every receive.
	cells    verbs.Pages
	cellsMR  verbs.MR
	cellsKey uint32

	send sendQueue
	recv recvQueue
	wait waitState

	failure  atomic.Pointer[error]
	reported atomic.Bool // a call has returned the failure
	closed   atomic.Bool // set before Close takes the queues' locks; checked under each
	closing  closeOnce
}

type sendQueue struct {
	mu         sync.Mutex
	connected  bool
	inline     int
	maxMessage int
	batch      []verbs.SendWR
	entries    []sendEntry   // by request number, modulo the depth
	posted     atomic.Uint64 // stored under mu, after entries
	retired    atomic.Uint64 // stored by the poller, after it has read entries
}

type sendEntry struct {
	id   uint64
	kind Kind
}

type recvQueue struct {
	mu      sync.Mutex
	batch   []verbs.RecvWR
	posted  uint64
	retired atomic.Uint64
}

// NewConn makes one end of a connection. It can [Conn.Expect] at once, and send after [Conn.Connect].
func (d *Domain) NewConn(config ConnConfig) (*Conn, error) {
	return d.conns.add(func() (*Conn, error) {
		info, attr, err := describe(d.port.device, d.port.card, d.port.name, d.port.number)
		if err != nil {
			return nil, err
		}
		if err := config.complete(info); err != nil {
			return nil, err
		}
		c := &Conn{domain: d, config: config, needsGRH: attr.GRHRequired}
		if err := c.create(); err != nil {
			return nil, errors.Join(err, c.destroy())
		}
		c.local = Endpoint{GID: config.GID, QPN: c.qp.Num(), PSN: rand.Uint32N(1 << 24), MTU: info.MTU, MaxMessage: info.MaxMessage}
		if !attr.Ethernet {
			c.local.LID = attr.LID
		}
		c.send.entries = make([]sendEntry, config.SendDepth)
		c.wait.init(config, info.Emulated)
		d.port.watch(c, true)
		return c, nil
	})
}

// complete fills in the defaults and checks the limits.
func (c *ConnConfig) complete(port PortInfo) error {
	if err := port.Usable(); err != nil {
		return err
	}
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, 128), cmp.Or(c.RecvDepth, 128)
	c.Timeout = cmp.Or(c.Timeout, 1800*time.Millisecond)
	c.GID = cmp.Or(c.GID, port.GIDs[0])
	switch {
	case c.SendDepth < 0 || c.RecvDepth < 0 || c.SendDepth > port.MaxDepth-c.RecvDepth:
		return fmt.Errorf("rdma: depths of %d and %d: they must be positive, and on %s add up to at most %d",
			c.SendDepth, c.RecvDepth, port.Name(), port.MaxDepth)
	case min(c.MaxCopy, c.MaxReceive) < 0 || max(c.MaxCopy, c.MaxReceive) > maxCopyLimit:
		return fmt.Errorf("rdma: MaxCopy %d and MaxReceive %d must be from 0 to %d", c.MaxCopy, c.MaxReceive, maxCopyLimit)
	case c.Timeout < 0:
		return fmt.Errorf("rdma: the timeout %v is negative", c.Timeout)
	case !slices.Contains(port.GIDs, c.GID):
		return fmt.Errorf("rdma: port %s has no %v; %s", port.Name(), c.GID, port.listGIDs())
	}
	return nil
}

func (c *Conn) create() (err error) {
	port, config := c.domain.port, &c.config
	if size := config.SendDepth*config.MaxCopy + config.RecvDepth*config.MaxReceive; size > 0 {
		if c.cells, err = verbs.AllocPages(size); err != nil {
			return wrap("allocate "+inBytes(size)+" for messages", err)
		}
		if c.cellsMR, err = c.domain.pd.RegMR(c.cells.Addr(), size, verbs.LocalWrite); err != nil {
			return wrapPinning(c.domain.registering(size, "message buffers"), err)
		}
		c.cellsKey, _ = c.cellsMR.Keys()
	}
	// A failure completes every request, signalled or not, so the queue has room for them all.
	if c.cq, err = port.device.CreateCQ(config.SendDepth + config.RecvDepth); err != nil {
		return wrapPinning("make a completion queue on "+port.Name(), err)
	}
	// No query gives the limit on inline data: a NIC refuses too much.
	for c.send.inline = min(config.MaxCopy, maxInline); ; c.send.inline /= 2 {
		c.qp, err = c.domain.pd.CreateQP(c.cq, verbs.QPCap{SendWR: config.SendDepth, RecvWR: config.RecvDepth, Inline: c.send.inline})
		if c.send.inline == 0 || !errors.Is(err, syscall.EINVAL) {
			break
		}
	}
	if errors.Is(err, syscall.EOPNOTSUPP) {
		err = fmt.Errorf("%w: the NIC has no reliable connections (Amazon's EFA has none)", err)
	}
	if err != nil {
		return wrapPinning("make a queue pair on "+port.Name(), err)
	}
	return wrap("initialize a queue pair on "+port.Name(),
		c.qp.Modify(&verbs.QPAttr{State: verbs.StateInit, Port: port.number, Access: verbs.RemoteWrite}))
}

// Endpoint returns this end's address, for the peer's [Conn.Connect].
func (c *Conn) Endpoint() Endpoint { return c.local }

// Connect aims this end at the peer, once. No packet is sent, so success does not prove that the
// peer can be reached: the first completion does. Let neither end send until both have connected.
func (c *Conn) Connect(peer Endpoint) error {
	peer.GID.Addr = peer.GID.Addr.Unmap().WithZone("")
	op := fmt.Sprintf("connect %s, %v, to %s", c.domain.port.Name(), c.local.GID, peer.GID.Addr)
	if err := c.local.canReach(peer); err != nil {
		return wrap(op, err)
	}
	c.send.mu.Lock()
	defer c.send.mu.Unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if c.send.connected {
		return wrap(op, errors.New("it is connected already"))
	}

	ours, theirs := c.local.GID.Addr.As16(), peer.GID.Addr.As16()
	attr := verbs.QPAttr{
		State: verbs.StateRTR, Port: c.domain.port.number, MTU: min(c.local.MTU, peer.MTU),
		DestQPN: peer.QPN, RecvPSN: peer.PSN, DestLID: peer.LID, MinRNRTimer: rnrTimer,
		Global:  c.local.GID.Type != InfiniBand || c.needsGRH || [8]byte(ours[:]) != [8]byte(theirs[:]),
		DestGID: theirs, GIDIndex: c.local.GID.Index, TrafficClass: c.config.TrafficClass,
		SendPSN: c.local.PSN, Timeout: timeoutCode(c.config.Timeout), RetryCount: retries, RNRRetry: retries,
	}
	err := c.qp.Modify(&attr)
	if err == nil {
		attr.State = verbs.StateRTS
		err = c.qp.Modify(&attr)
	}
	switch {
	case err == nil:
		c.send.connected, c.send.maxMessage = true, int(min(c.local.MaxMessage, peer.MaxMessage, 1<<30))
		return nil
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		err = fmt.Errorf("%w: the kernel found no way to the peer from %s; does ping work between the two addresses?",
			err, cmp.Or(c.local.GID.Netdev, "this port"))
	case errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.ENODEV), errors.Is(err, syscall.ENODATA):
		err = fmt.Errorf("%w: the GID has gone, or the route to the peer leaves by another interface", err)
	}
	c.fail(wrap(op, err))
	return c.usable()
}

// canReach checks an endpoint that came from outside.
func (e Endpoint) canReach(peer Endpoint) error {
	switch {
	case !peer.GID.Addr.IsValid() || peer.GID.Addr.IsUnspecified() || peer.GID.Addr.IsMulticast():
		return errors.New("the peer's endpoint has no GID")
	case !e.GID.Matches(peer.GID):
		return fmt.Errorf("the peer's GID (%.20q) is of another type, IP version or scope; choose this end's with PortInfo.GIDFor", peer.GID.Type)
	case e.GID.Type == InfiniBand && peer.LID == 0:
		return errors.New("the peer's endpoint has no LID; is a subnet manager running?")
	case peer.QPN < 2 || peer.QPN >= 1<<24 || peer.PSN >= 1<<24:
		return fmt.Errorf("the peer's queue pair number %d or sequence number %d is out of range", peer.QPN, peer.PSN)
	case peer.MTU < 256 || peer.MTU > 4096 || peer.MTU&(peer.MTU-1) != 0 || peer.MaxMessage < maxCopyLimit:
		return fmt.Errorf("the peer's MTU %d or longest message %d is out of range", peer.MTU, peer.MaxMessage)
	}
	return nil
}

// timeoutCode returns the least n for which all tries, of 4.096 µs × 2^n each, take total. It is never 0, which means for ever.
func timeoutCode(total time.Duration) uint8 {
	n := uint8(1)
	for n < 31 && (retries+1)*(4096*time.Nanosecond<<n) < total {
		n++
	}
	return n
}

// fail records the first failure, or a cause that explains a bare flush, and wakes Wait.
func (c *Conn) fail(err error) {
	for {
		old := c.failure.Load()
		if old != nil && (!errors.Is(*old, Flushed) || errors.Is(err, Flushed)) {
			return
		}
		if c.failure.CompareAndSwap(old, &err) {
			c.cq.Wake()
			return
		}
	}
}

// usable returns the error that the caller must pass on, if the connection has ended.
func (c *Conn) usable() error {
	if c.closed.Load() {
		return ErrClosed
	}
	if err := c.failure.Load(); err != nil {
		c.reported.Store(true)
		return *err
	}
	return nil
}

// Close ends the connection, and abandons what is in flight. It is a fence: once it returns, the
// NIC neither reads nor writes memory for this connection. Calls that are under way return [ErrClosed].
//
// So that no failure goes unseen, it returns one that no other call has.
func (c *Conn) Close() error {
	return c.closing.do(func() error {
		defer c.domain.conns.remove(c)
		c.closed.Store(true)
		c.cq.Wake()
		for _, mu := range []*sync.Mutex{&c.wait.mu, &c.send.mu, &c.recv.mu} {
			mu.Lock()
			defer mu.Unlock()
		}
		c.wait.unwatch()
		c.domain.port.watch(c, false)

		// The bound matters while the peer keeps the queue filling.
		var discard [pollBatch]Completion
		for left := c.config.SendDepth + c.config.RecvDepth; left > 0 && c.reap(discard[:]) > 0; left-- {
		}
		var unseen error
		if err := c.failure.Load(); err != nil && !c.reported.Load() {
			unseen = *err
		}
		return errors.Join(unseen, c.destroy())
	})
}

// destroy frees whatever create made, and stops at a step that fails: the NIC may still use the rest.
func (c *Conn) destroy() error {
	if c.qp != nil {
		// Destroying is the fence. The error state first stops the NIC at once, if the NIC still listens.
		_ = c.qp.Modify(&verbs.QPAttr{State: verbs.StateError})
		if err := c.qp.Close(); err != nil {
			return wrap("destroy a queue pair", err)
		}
	}
	if c.cq != nil {
		if err := c.cq.Close(); err != nil {
			return wrap("destroy a completion queue", err)
		}
	}
	if c.cellsMR != nil {
		if err := c.cellsMR.Close(); err != nil {
			return wrap("deregister message buffers", err)
		}
	}
	if c.cells != nil {
		return c.cells.Free()
	}
	return nil
}
