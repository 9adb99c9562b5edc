// Package tcplink carries frames over TCP, between any two kinds of memory.
//
// The consumer dials one socket for messages and several for data. The sender cuts frames into
// segments, each of which says where it belongs, and each data socket takes the next one when it is
// free. So for a GPU the copy out, the send, the receive and the copy in overlap within one frame.
// Each socket is a TLS connection of its own, unless both ends allow plaintext, so the cipher uses as many cores.
package tcplink

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// Kind is the tcp link.
var Kind = link.Kind{Name: link.TCP, Listen: listen, Dial: dial}

// MaxConnections is the most data sockets that a connection has.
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
	// The consumer pins the key, and keeps to the producer's rule as well as its own. Otherwise, whoever is between
	// the two could talk a lenient consumer into showing its token in the clear.
	Key       ed25519.PublicKey `json:"key"`
	Plaintext plaintextRule     `json:"plaintext"`
}

var errCopies = fmt.Errorf("%w: tcp copies every byte through the kernel", link.ErrNotZeroCopy)

type listener struct {
	*sock.Gate
	offer   offer
	source  link.Source
	options link.Options
	key     ed25519.PublicKey
}

func listen(source link.Source, o link.Options) (link.Listener, error) {
	if o.RequireZeroCopy {
		return nil, errCopies
	}
	own, err := ownIdentity()
	if err != nil {
		return nil, err
	}
	config := net.ListenConfig{KeepAlive: -1} // the protocol has its own heartbeat
	config.SetMultipathTCP(false)
	l, err := config.Listen(context.Background(), "tcp", listenAddress(o))
	if err != nil {
		return nil, err
	}
	gate := sock.NewGate(l, upgrade(ruleOf(o), tls.Server, own.config), o.Refused)
	return &listener{gate, offerFor(l.Addr().(*net.TCPAddr), o), source, o, own.public}, nil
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
	return &sender{Conn: conn, source: l.source}, answer, nil
}

// stripes chooses how many data sockets to use. One core drives about 3 GB/s through one socket,
// and small frames are bound by their count long before that.
func stripes(slotSize int) int {
	return min(max(runtime.GOMAXPROCS(0)*3/4, 1), 12, 1+slotSize/(32<<10))
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	if o.RequireZeroCopy {
		return nil, link.Path{}, errCopies
	}
	var offered offer
	if err := json.Unmarshal(text, &offered); err != nil || offered.Address == "" {
		return nil, link.Path{}, errors.New("the producer's tcp offer has no address")
	}
	want := o.Connections
	if want == 0 {
		want = stripes(ring.Layout.SlotSize)
	}
	var r reply
	token := sock.NewToken()
	if err := join(ctx, request{token.Hash(), want}, &r); err != nil {
		return nil, link.Path{}, err
	}
	if r.Connections < 1 || r.Connections > MaxConnections || r.Memory != link.Host && r.Memory != link.Staged {
		return nil, link.Path{}, fmt.Errorf("the producer's tcp reply names %d connections and %.32q memory", r.Connections, r.Memory)
	}
	rule := min(ruleOf(o), r.Plaintext)
	conn, err := offered.dial(ctx, upgrade(rule, tls.Client, tlspin.Client(r.Key)), token, 1+r.Connections)
	if err != nil {
		return nil, link.Path{}, fmt.Errorf("%w: %s", err, offered.advice())
	}
	receiver, err := newReceiver(conn, ring)
	if err == nil {
		err = conn.Answered(ctx)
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
		path.Why += "; it is encrypted, as only one end allows plaintext"
	}
	return receiver, path, nil
}

// staging makes a stream, and n pinned buffers of the given size, which last until conn is closed.
// Closing waits for the stream, so no copy outlives it.
func staging(conn *sock.Conn, device *gpu.Device, n, size int) (*gpu.Stream, []gpu.Span, error) {
	buffer, err := device.Pinned().Alloc(n * size)
	if err != nil {
		return nil, nil, err
	}
	conn.Defer(func() { _ = buffer.Free() })
	stream, err := device.NewStream()
	if err != nil {
		return nil, nil, err
	}
	conn.Defer(func() { _ = stream.Close() }) // a fault has already broken the connection
	spans := make([]gpu.Span, n)
	for i := range spans {
		spans[i] = buffer.Span().Slice(i*size, (i+1)*size)
	}
	return stream, spans, nil
}
