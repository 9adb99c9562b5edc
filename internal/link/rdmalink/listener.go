package rdmalink

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

type listener struct {
	source  link.Source
	options link.Options
	ladder  ladder
	ports   []offeredPort

	mu    sync.Mutex
	cards map[string]*card // by port, opened on first use
}

// A NIC is one of the producer's ports. All its consumers share the domain, and so the
// registrations: nothing in it is open to a peer.
type card struct {
	port    *rdma.Port
	domain  *rdma.Domain
	origins map[string]*origin // by mode
}

// An origin is the source, registered in one mode, and a probe in the same kind of memory.
type origin struct {
	mode        string
	ring        *rdma.Region // nil if staged
	probe       *rdma.Region
	probeBuffer *gpu.Buffer
	nonce       []byte
}

// listen registers the source with the best port that takes it, so that what is wrong is found at start-up.
func listen(source link.Source, o link.Options) (link.Listener, error) {
	ports, err := localPorts(source.Buffer.Memory(), o)
	if err != nil {
		return nil, err
	}
	l := &listener{source: source, options: o, ladder: ladder{source.Buffer, source.Slots, o.OnFallback}, cards: map[string]*card{}}
	var failures failures
	for i, p := range ports {
		if _, _, _, err := l.prepare(p.Name, nil, o.RequireZeroCopy); err != nil {
			failures = append(failures, errors.Join(err, l.Close()))
			continue
		}
		for _, err := range failures {
			o.OnFallback(err.Error())
		}
		l.ports = ports[i:]
		return l, nil
	}
	return nil, failures
}

// Offer implements link.Listener.
func (l *listener) Offer() any { return offer{Ports: l.ports, ZeroCopy: l.options.RequireZeroCopy} }

// prepare climbs the ladder on a port. It keeps what registers, and tries the rest anew each time.
func (l *listener) prepare(port string, avoid []string, zeroCopy bool) (c *card, o *origin, why string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c = l.cards[port]; c == nil {
		c = &card{origins: map[string]*origin{}}
		if c.port, c.domain, err = openDomain(port); err != nil {
			return nil, nil, "", err
		}
		if l.cards[port] = c; len(l.cards) == 1 {
			moveNear(c.port, l.ladder.buffer)
		}
	}
	mode, why, err := l.ladder.climb(port, avoid, zeroCopy, func(mode string) error {
		if c.origins[mode] != nil {
			return nil
		}
		o := &origin{mode: mode, nonce: make([]byte, nonceSize)}
		if err := o.register(c.domain, l.ladder); err != nil {
			return errors.Join(err, o.close())
		}
		c.origins[mode] = o
		return nil
	})
	return c, c.origins[mode], why, err
}

func openDomain(name string) (*rdma.Port, *rdma.Domain, error) {
	port, err := rdma.Open(name)
	if err != nil {
		return nil, nil, err
	}
	domain, err := port.NewDomain()
	if err != nil {
		return nil, nil, errors.Join(err, port.Close())
	}
	return port, domain, nil
}

func (o *origin) register(domain *rdma.Domain, l ladder) (err error) {
	memory := l.buffer.Memory()
	if o.mode == link.Staged {
		memory = memory.Device().Pinned()
	} else if o.ring, err = l.register(domain, o.mode, rdma.Source); err != nil {
		return err
	}
	if o.probeBuffer, err = memory.Alloc(link.ProbeSize); err != nil {
		return err
	}
	rand.Read(o.nonce)
	if err := gpu.Copy(o.probeBuffer.Span(), gpu.WrapBytes(probeBytes(o.nonce)).Span()); err != nil {
		return err
	}
	o.probe, err = register(domain, o.probeBuffer, o.mode, rdma.Source)
	return err
}

func (o *origin) close() error {
	return errors.Join(release(o.ring, nil), release(o.probe, o.probeBuffer))
}

// Accept implements link.Listener.
func (l *listener) Accept(text json.RawMessage, ring gpuring.Layout) (link.Sender, any, error) {
	r, err := parseRequest(text, ring)
	if err != nil {
		return nil, nil, err
	}
	same := func(g rdma.GID) bool { return g.Addr == r.GID.Addr && g.Type == r.GID.Type }
	if !slices.ContainsFunc(l.ports, func(p offeredPort) bool { return p.Name == r.Port && slices.ContainsFunc(p.GIDs, same) }) {
		return nil, nil, malformed("it asks for port %.80q at %.80q, which was not offered", r.Port, r.GID.Addr)
	}
	if l.options.RequireZeroCopy && r.Mode == link.Staged {
		return nil, nil, fmt.Errorf("%w: the consumer stages its frames", link.ErrNotZeroCopy)
	}
	c, origin, why, err := l.prepare(r.Port, r.Avoid, l.options.RequireZeroCopy || r.ZeroCopy)
	if err != nil {
		return nil, nil, err
	}
	// The address may have moved in the table since it was offered.
	info, err := c.port.Info()
	if err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(info.GIDs, func(g rdma.GID) bool {
		return same(g) && (l.options.GIDIndex == nil || g.Index == *l.options.GIDIndex)
	})
	if i < 0 {
		return nil, nil, fmt.Errorf("port %s no longer has the address %s; restore it, or restart the producer", r.Port, r.GID.Addr)
	}

	s := &sender{source: l.source.Buffer, origin: origin, peer: r, layout: ring, completed: make(chan struct{}, 1)}
	if err := s.open(c.domain, info.GIDs[i], l.options, l.source.SlotSize); err != nil {
		return nil, nil, errors.Join(err, s.Close())
	}
	return s, reply{endpoints: s.endpoints(), Mode: origin.mode, Why: why, Nonce: origin.nonce}, nil
}

// StopListening implements link.Listener. Queue pairs have no address to free.
func (l *listener) StopListening() {}

// Close implements link.Listener.
func (l *listener) Close() (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.cards {
		err = errors.Join(err, c.port.Close())
		for _, o := range c.origins {
			err = errors.Join(err, o.close())
		}
	}
	clear(l.cards)
	return err
}
