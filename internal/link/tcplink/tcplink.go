// Package tcplink is the link that carries frames over TCP, between any two kinds of memory.
//
// The consumer dials one socket for messages and several for data (address.go). The sender splits frames into segments, each of
// which says where its bytes belong (segment.go). Whichever data socket is free sends the next segment. So for GPU rings the
// copy out, the send, the receive and the copy in overlap within one frame (sender.go, receiver.go, staging.go). Unless both ends
// allow plaintext, each socket is a separate TLS connection, which spreads encryption over several cores (tls.go).
package tcplink

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// Kind is the tcp link.
var Kind = link.Kind{Name: link.TCP, Listen: listen, Dial: dial, NoPlaintext: true}

// MaxConnections is the maximum number of data sockets in a connection.
const MaxConnections = 32

type offer struct {
	Address string `json:"address"`
	// Alternatives are the host's other addresses, if the producer listens on all of them.
	Alternatives []string `json:"alternatives,omitempty"`
}

type request struct {
	TokenHash   string `json:"token_sha256"`
	Connections int    `json:"connections"`
}

type reply struct {
	Connections int    `json:"connections"`
	Memory      string `json:"memory"`
	// The consumer pins Key, and obeys the producer's plaintext rule as well as its own. Otherwise an attacker between the two
	// could make a consumer that allows plaintext send its token unencrypted.
	Key       ed25519.PublicKey `json:"key"`
	Plaintext plaintextRule     `json:"plaintext"`
}

var errCopies = fmt.Errorf("%w: tcp copies every byte through the kernel", link.ErrNotZeroCopy)

type listener struct {
	*sock.Listener
	offer   offer
	source  link.Source
	options link.Options
	key     ed25519.PublicKey
}

func listen(source link.Source, o link.Options) (link.Listener, error) {
	if o.RequireZeroCopy {
		return nil, errCopies
	}
	identity, err := ownIdentity()
	if err != nil {
		return nil, err
	}
	config := net.ListenConfig{KeepAlive: -1} // the protocol has its own heartbeat
	config.SetMultipathTCP(false)
	l, err := config.Listen(context.Background(), "tcp", listenAddress(o))
	if err != nil {
		return nil, err
	}
	secure := upgrade(ruleOf(o), tls.Server, identity.config)
	sockets := sock.NewListener(l, func(socket net.Conn) (net.Conn, error) {
		if isLoopback(socket) {
			avoidPacing(socket)
		}
		return secure(socket)
	}, o.OnRefusal)
	return &listener{sockets, offerFor(l.Addr().(*net.TCPAddr), o), source, o, identity.public}, nil
}

func (l *listener) Offer() any { return l.offer }

func (l *listener) Accept(text json.RawMessage, _ gpuring.Layout) (link.Sender, any, error) {
	var r request
	if err := json.Unmarshal(text, &r); err != nil {
		return nil, nil, fmt.Errorf("bad tcp request: %w", err)
	}
	if r.Connections < 1 || r.Connections > MaxConnections {
		return nil, nil, fmt.Errorf("%d tcp connections: the number must be from 1 to %d", r.Connections, MaxConnections)
	}
	if l.options.Connections > 0 {
		r.Connections = min(l.options.Connections, MaxConnections)
	}
	conn, err := l.Expect(1+r.Connections, r.TokenHash)
	if err != nil {
		return nil, nil, err
	}
	answer := reply{r.Connections, link.Mode(l.source.Buffer.Memory(), link.Staged), l.key, ruleOf(l.options)}
	return &sender{Conn: conn, source: l.source, options: l.options}, answer, nil
}

// DefaultConnections chooses the number of data sockets. One core moves about 3 GB/s through one socket. Small frames reach a
// limit on frames per second long before that, so more sockets would not help them.
func DefaultConnections(slotSize int) int { return connectionsFor(slotSize, runtime.GOMAXPROCS(0)) }

func connectionsFor(slotSize, cores int) int {
	return min(max(cores*3/4, 2), cores, 12, 1+slotSize/(32<<10))
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	if o.RequireZeroCopy {
		return nil, link.Path{}, errCopies
	}
	var offered offer
	if err := json.Unmarshal(text, &offered); err != nil || offered.Address == "" {
		return nil, link.Path{}, errors.New("the producer's tcp offer has no address")
	}
	want := cmp.Or(o.Connections, DefaultConnections(ring.Layout.SlotSize))
	var r reply
	token := sock.NewToken()
	if err := join(ctx, request{token.Hash(), want}, &r); err != nil {
		return nil, link.Path{}, err
	}
	if r.Connections < 1 || r.Connections > MaxConnections || r.Memory != link.Host && r.Memory != link.Staged {
		return nil, link.Path{}, fmt.Errorf("the producer's tcp reply is invalid: it has %d connections and the mode %.32q", r.Connections, r.Memory)
	}
	rule := min(ruleOf(o), r.Plaintext)
	conn, err := offered.dial(ctx, upgrade(rule, tls.Client, tlspin.Client(r.Key)), token, 1+r.Connections)
	if err != nil {
		return nil, link.Path{}, fmt.Errorf("%w: %s", err, offered.advice())
	}
	receiver, err := newReceiver(conn, ring, o)
	if err == nil {
		err = conn.AwaitEstablished(ctx)
	}
	if err != nil {
		conn.Close()
		return nil, link.Path{}, err
	}
	path := link.Path{Link: link.TCP, Producer: r.Memory, Consumer: link.Mode(ring.Buffer.Memory(), link.Staged)}
	path.Why = "tcp copies every byte through the kernel"
	if r.Connections > 1 {
		path.Why += fmt.Sprintf(", on %d connections", r.Connections)
	}
	path.Encrypted = !slices.ContainsFunc(conn.Sockets, func(s net.Conn) bool { _, ok := s.(*tlsSocket); return !ok })
	if path.Encrypted && (o.Plaintext || r.Plaintext == toAnyone) {
		path.Why += "; it is encrypted, because only one end allows plaintext"
	}
	return receiver, path, nil
}
