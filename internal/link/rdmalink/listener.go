package rdmalink

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// errUnusable starts the producer's refusal of a port and a mode. Other ports or modes may work.
var errUnusable = errors.New("the port cannot send the ring")

type listener struct {
	source  link.Source
	options link.Options
	failed  []gpudirect.Choice // at start-up

	mu       sync.Mutex
	selector *gpudirect.Selector
	nics     map[string]*nic // by port, opened on first use

	// See offer.go.
	ports      []offeredPort
	unusable   string // why the other ports are not offered
	portStates string // as they were ranked
	rankedAt   int    // the number of the stateCache's reading that led to that
	expected   []*expectedJoin

	// See reset.go.
	retired   []*nic
	retireErr error
}

// A nic is one of the producer's ports. No peer can write to its domain, so all consumers share its registrations.
type nic struct {
	port          *rdma.Port
	domain        *rdma.Domain
	registrations map[string]*registration // by mode
	unwatch       func() bool              // stops waiting for the NIC to fail
}

// A registration is the source ring registered in one mode, with a probe buffer in the same kind of memory.
type registration struct {
	mode        string
	ring        *rdma.Region // nil if staged
	probe       *rdma.Region
	probeBuffer *gpu.Buffer
	nonce       []byte
	users       int // the senders; listener.mu guards it
}

// listen registers the source by the best choice that works, so that problems are reported at start-up.
func listen(source link.Source, o link.Options) (link.Listener, error) {
	l := &listener{source: source, options: o, nics: map[string]*nic{}}
	selector, err := gpudirect.NewSelector(system(), source.Buffer.Memory(), o)
	if o.AwaitPort && errors.As(err, new(link.Outage)) {
		l.unusable = err.Error()
		return l, nil
	} else if err != nil {
		return nil, err
	}
	l.selector = selector
	var failures gpudirect.Failures
	for i, c := range selector.Choices {
		l.mu.Lock() // onNICFailure may already run
		_, _, err := l.register(c.Port.Name(), c.Mode, o.RequireZeroCopy)
		l.mu.Unlock()
		if err == nil {
			reportFallbacks(o, failures)
			l.failed = selector.Choices[:i]
			l.useSelector(selector)
			return l, nil
		}
		if failures = append(failures, errors.Join(err, l.Close())); errors.As(err, new(link.AllocError)) {
			break
		}
	}
	return nil, failures
}

// acquire returns the source's registration in the best mode that a request allows, for the caller to release. It retries
// the modes that did not register before, as the cause may have gone. If the result is staged, why holds the reasons.
func (l *listener) acquire(q request) (n *nic, r *registration, why string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = errors.New("the consumer has ruled out every mode")
	for _, c := range l.selector.Choices {
		switch {
		case c.Port.Name() != q.Port || slices.Index(modes, c.Mode) > slices.Index(modes, q.AtLeast):
		case gpudirect.IsDirect(c.Mode) && slices.Contains(q.Avoid, c.Mode):
			err = l.selector.Failed(q.Port, c.Mode, gpudirect.ErrProbe)
		default:
			n, r, err = l.register(q.Port, c.Mode, l.options.RequireZeroCopy || q.ZeroCopy)
			if errors.As(err, new(link.AllocError)) || errors.Is(err, link.ErrNotZeroCopy) {
				return nil, nil, "", err
			}
			if err == nil {
				if r.users++; c.Mode == link.Staged {
					why = l.selector.WhyStaged(q.Port)
				}
				return n, r, why, nil
			}
		}
	}
	return nil, nil, "", fmt.Errorf("%w: %w", errUnusable, err)
}

// release gives back what acquire returned. The last registration stays, so that the next consumer need not wait for one.
func (l *listener) release(r *registration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.users--
	l.retireFailed()
	for _, n := range l.nics {
		for _, other := range n.registrations {
			if other != r {
				return l.closeIdle()
			}
		}
	}
	return nil
}

// closeIdle closes the registrations that no sender uses. Each takes its own share of BAR1, or of the locked-memory limit.
func (l *listener) closeIdle() (err error) {
	for _, n := range l.nics {
		for mode, r := range n.registrations {
			if r.users == 0 {
				err = errors.Join(err, r.close())
				delete(n.registrations, mode)
			}
		}
	}
	return err
}

// register returns the source's registration on a port in one mode, and makes it if there is none.
func (l *listener) register(port, mode string, zeroCopy bool) (n *nic, r *registration, err error) {
	memory := ringMemory{l.source.Buffer, l.source.Slots}
	l.retireFailed()
	if n = l.nics[port]; n == nil {
		n = &nic{registrations: map[string]*registration{}}
		if n.port, n.domain, err = gpudirect.OpenDomain(port); err != nil {
			return nil, nil, err
		}
		l.nics[port], n.unwatch = n, n.port.AfterFailure(l.onNICFailure)
		if len(l.nics) == 1 {
			memory.moveNear(n.port)
		}
	}
	err = l.selector.Try(port, mode, zeroCopy, func() error {
		if n.registrations[mode] != nil {
			return nil
		}
		if err := l.closeIdle(); err != nil {
			return err
		}
		r := &registration{mode: mode, nonce: make([]byte, nonceSize)}
		if err := r.register(n.domain, memory, l.options); err != nil {
			return errors.Join(err, r.close())
		}
		n.registrations[mode] = r
		return nil
	})
	return n, n.registrations[mode], err
}

func (r *registration) register(domain *rdma.Domain, m ringMemory, o link.Options) (err error) {
	memory := m.buffer.Memory()
	if r.mode == link.Staged {
		memory = memory.Device().Pinned()
	} else if r.ring, err = m.register(domain, r.mode, rdma.Source); err != nil {
		return err
	}
	if r.probeBuffer, err = o.Alloc(memory, link.ProbeSize); err != nil {
		return err
	}
	rand.Read(r.nonce)
	if err := gpu.Copy(r.probeBuffer.Span(), gpu.WrapBytes(probeBytes(r.nonce)).Span()); err != nil {
		return err
	}
	r.probe, err = gpudirect.Register(domain, r.probeBuffer, r.mode, rdma.Source)
	return err
}

func (r *registration) close() error {
	return errors.Join(release(r.ring, nil), release(r.probe, r.probeBuffer))
}

// Accept implements link.Listener.
func (l *listener) Accept(text json.RawMessage, ring gpuring.Layout) (link.Sender, any, error) {
	r, err := parseRequest(text, ring, l.source.SideDataSize)
	if err != nil {
		return nil, nil, err
	}
	same := func(g rdma.GID) bool { return g.Addr == r.GID.Addr && g.Type == r.GID.Type }
	if !slices.ContainsFunc(l.offer().Ports, func(p offeredPort) bool { return p.Name == r.Port && slices.ContainsFunc(p.GIDs, same) }) {
		return nil, nil, fmt.Errorf("port %.80q at %.80q was not offered, or has gone down", r.Port, r.GID.Addr)
	}
	if l.options.RequireZeroCopy && r.Mode == link.Staged {
		return nil, nil, fmt.Errorf("%w: the consumer is staged", link.ErrNotZeroCopy)
	}
	n, registration, why, err := l.acquire(r)
	if err != nil {
		return nil, nil, err
	}
	release := func() error { return l.release(registration) }
	// The GID's index may have changed since it was offered, so look it up again.
	info, err := n.port.Info()
	if err != nil {
		return nil, nil, errors.Join(err, release())
	}
	i := slices.IndexFunc(info.GIDs, func(g rdma.GID) bool {
		return same(g) && (l.options.GIDIndex == nil || g.Index == *l.options.GIDIndex)
	})
	if i < 0 {
		return nil, nil, errors.Join(fmt.Errorf("port %s no longer has the address %s", r.Port, r.GID.Addr), release())
	}

	s := &sender{source: l.source, registration: registration, unregister: release, peer: r, layout: ring, completed: make(link.Wakeup, 1)}
	s.claim = func() func() { return l.claim(r.Port) }
	if err := s.open(n, info.GIDs[i], l.options); err != nil {
		return nil, nil, errors.Join(err, s.Close())
	}
	return s, reply{endpoints: s.endpoints(), Mode: registration.mode, Why: why, Nonce: registration.nonce}, nil
}

// StopListening implements link.Listener. Queue pairs have no address to free.
func (l *listener) StopListening() {}

// Close implements link.Listener.
func (l *listener) Close() (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.retireErr
	for _, n := range slices.AppendSeq(l.retired, maps.Values(l.nics)) {
		err = errors.Join(err, n.close())
	}
	l.retired, l.retireErr = nil, nil
	clear(l.nics)
	for len(l.expected) > 0 {
		l.stopExpecting(0)
	}
	return err
}
