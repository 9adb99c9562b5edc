package tcplink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

const (
	loopback = "127.0.0.1"
	// maxAddresses and nextAddressDelay let a consumer try every address within link.SetupTimeout.
	maxAddresses     = 24
	nextAddressDelay = 250 * time.Millisecond
	// handshakeGrace is how long to delay the next address once one has accepted a socket.
	handshakeGrace = 2 * time.Second
)

// listenAddress defaults to the local address of the NATS connection, because consumers can usually reach that address too.
func listenAddress(o link.Options) string {
	return withPort(cmp.Or(o.Listen, o.NATSAddress, loopback), "0")
}

func withPort(address, port string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(address, port)
}

// offerFor returns the addresses that consumers should dial to reach a listener.
func offerFor(bound *net.TCPAddr, o link.Options) offer {
	port := strconv.Itoa(bound.Port)
	switch {
	case o.Advertise != "":
		return offer{Address: withPort(o.Advertise, port)}
	case !bound.IP.IsUnspecified():
		return offer{Address: bound.String()}
	}
	addresses := HostAddresses()
	if i := slices.Index(addresses, o.NATSAddress); i > 0 {
		addresses = slices.Insert(slices.Delete(addresses, i, i+1), 0, o.NATSAddress)
	}
	addresses = addresses[:min(len(addresses), maxAddresses)]
	for i, host := range addresses {
		addresses[i] = net.JoinHostPort(host, port)
	}
	return offer{addresses[0], addresses[1:]}
}

// HostAddresses lists the IP addresses by which other hosts might reach this one, IPv4 first. A host that has none
// gets its loopback address.
func HostAddresses() []string {
	var v4, v6 []string
	interfaces, _ := net.Interfaces() // a sandbox may hide them
	for _, nic := range interfaces {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		addresses, _ := nic.Addrs()
		for _, a := range addresses {
			switch n, ok := a.(*net.IPNet); {
			case !ok || !n.IP.IsGlobalUnicast():
			case n.IP.To4() != nil:
				v4 = append(v4, n.IP.String())
			default:
				v6 = append(v6, n.IP.String())
			}
		}
	}
	if len(v4)+len(v6) == 0 {
		return []string{loopback}
	}
	return append(v4, v6...)
}

// candidates orders the offer's addresses. Addresses that this host also has go last: a container bridge has the same address
// on every host, and a different producer may be listening on it here.
func (o offer) candidates() []string {
	if len(o.Alternatives) == 0 {
		return []string{o.Address}
	}
	var remote, local []string
	own := HostAddresses()
	for _, address := range append([]string{o.Address}, o.Alternatives[:min(len(o.Alternatives), maxAddresses-1)]...) {
		if host, _, _ := net.SplitHostPort(address); slices.Contains(own, host) {
			local = append(local, address)
		} else {
			remote = append(remote, address)
		}
	}
	return append(remote, local...)
}

var errNotFirst = errors.New("another address answered first")

// dial connects to the first address that completes the upgrade. As in Happy Eyeballs (RFC 8305), it starts on the next address
// when one fails or is slow. The token is sent to only one address.
func (o offer) dial(ctx context.Context, upgrade sock.Upgrade, token sock.Token, sockets int) (*sock.Conn, error) {
	type result struct {
		conn *sock.Conn
		err  error
	}
	addresses := o.candidates()
	results, accepted := make(chan result, len(addresses)), make(link.Wakeup, 1)
	var chosen atomic.Pointer[string]
	var attempts sync.WaitGroup
	defer attempts.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	attempt := func(address *string) {
		conn, err := sock.Dial(ctx, "tcp", *address, func(socket net.Conn) (net.Conn, error) {
			accepted.Signal()
			upgraded, err := upgrade(socket)
			if err == nil && !chosen.CompareAndSwap(nil, address) && chosen.Load() != address {
				err = errNotFirst
			}
			return upgraded, err
		}, token, sockets)
		results <- result{conn, err}
	}

	var failures error
	next := time.NewTimer(0)
	defer next.Stop()
	for started, failed := 0, 0; ; {
		select {
		case <-next.C:
			if started < len(addresses) && chosen.Load() == nil {
				address := &addresses[started]
				attempts.Go(func() { attempt(address) })
				started++
				next.Reset(nextAddressDelay)
			}
		case <-accepted:
			next.Reset(handshakeGrace)
		case r := <-results:
			if r.err == nil {
				return r.conn, nil
			}
			if failures == nil {
				failures = r.err
			} else {
				failures = fmt.Errorf("%w; %w", failures, r.err)
			}
			failed++
			if failed == started && (started == len(addresses) || chosen.Load() != nil) {
				return nil, failures
			}
			select {
			case <-accepted: // discard a signal that the failed attempt may have left
			default:
			}
			next.Reset(0)
		}
	}
}

// advice says what to do when none of the offer's addresses works.
func (o offer) advice() string {
	if host, _, _ := net.SplitHostPort(o.Address); net.ParseIP(host).IsLoopback() {
		return "the producer offers only its loopback address, which is the default when it reaches NATS over loopback (for example, through a leaf node): start the producer with --listen 0.0.0.0"
	}
	return "give the producer an address that this host can reach, with --listen or --advertise"
}

func isLoopback(socket net.Conn) bool {
	peer, _ := socket.RemoteAddr().(*net.TCPAddr)
	return peer != nil && peer.IP.IsLoopback()
}
