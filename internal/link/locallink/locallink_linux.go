// Package locallink is the link between two processes on one Linux host.
//
// The consumer passes its ring to the producer as a file descriptor, and the producer copies each frame into it. So the
// consumer gives the GPU no work, and the link causes no GPU context switch between the two processes. Descriptors and side data
// go through a queue in shared host memory, and credits come back through a mailbox beside it. A socket wakes either end, only
// if it is asleep.
//
// This file holds the set-up, and queue_linux.go the layout of the shared memory. sender_linux.go and receiver_linux.go are the
// frames' way, and mailbox_linux.go is the credits'. wait_linux.go says how each end waits for the other, and
// gather_linux.go how both stay awake for a dense stream. pool_linux.go spreads large host copies over several cores.
// early_linux.go and signal_linux.go are the short way for a GPU frame.
package locallink

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// Kind is the local link. It is unfenced because the consumer cannot force the producer to unmap the ring.
var Kind = link.Kind{Name: link.Local, Listen: listen, Dial: dial, Map: mapSource, Unfenced: true, NoPlaintext: true}

const socketPrefix = "@penstock-"

type offer struct {
	Socket string `json:"socket"`
}

type request struct {
	GPU       string `json:"gpu,omitempty"` // the UUID of the GPU that holds the ring, if one does
	Nonce     string `json:"nonce"`         // for the probe write
	TokenHash string `json:"token_sha256"`
	Sparse    bool   `json:"sparse,omitempty"` // as in link.Ring
	Ring      string `json:"ring,omitempty"`   // empty if the consumer has its own: see lend_linux.go
}

type reply struct {
	Memory string `json:"memory"`
	// The layout of a ring that is lent.
	Slots  int `json:"slots,omitempty"`
	Stride int `json:"stride,omitempty"`
}

func checkZeroCopy(o link.Options, m gpu.Memory) error {
	if o.RequireZeroCopy && !m.OnDevice() {
		return fmt.Errorf("%w: the local link is zero-copy only between GPU rings, and this one is in %s memory", link.ErrNotZeroCopy, m)
	}
	return nil
}

type listener struct {
	*sock.Listener
	socket    string
	source    link.Source
	options   link.Options
	signaller *signaller    // held here so that no consumer's coming or going makes or frees it
	lenders   *atomic.Int32 // that are established
}

func listen(source link.Source, o link.Options) (link.Listener, error) {
	if err := checkZeroCopy(o, source.Buffer.Memory()); err != nil {
		return nil, err
	}
	socket := socketPrefix + rand.Text()
	l, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	return &listener{sock.NewListener(l, sock.NoUpgrade, o.OnRefusal), socket, source, o, retainSignaller(source.Buffer.Memory()), new(atomic.Int32)}, nil
}

func (l *listener) Close() error {
	err, signaller := l.Listener.Close(), l.signaller
	l.signaller = nil
	return errors.Join(err, signaller.release())
}

func (l *listener) Offer() any { return offer{l.socket} }

func (l *listener) Accept(text json.RawMessage, layout gpuring.Layout) (link.Sender, any, error) {
	var r request
	err := json.Unmarshal(text, &r)
	if err == nil && r.Ring != "" {
		return l.acceptBorrower(r, layout)
	}
	if err != nil || r.Nonce == "" || len(r.Nonce) > link.ProbeSize {
		return nil, nil, errors.New("bad local request: it needs a nonce")
	}
	if r.GPU == "" {
		if err := checkZeroCopy(l.options, gpu.Host); err != nil {
			return nil, nil, err
		}
	}
	conn, err := l.Expect(2, r.TokenHash)
	if err != nil {
		return nil, nil, err
	}
	return l.newSender(conn, r, layout), reply{Memory: link.Mode(l.source.Buffer.Memory(), link.IPC)}, nil
}

func (l *listener) newSender(conn *sock.Conn, r request, layout gpuring.Layout) *sender {
	s := &sender{Conn: conn, from: l.source.Buffer.Memory(), request: r, ring: link.Ring{Layout: layout}, sideDataSize: l.source.SideDataSize}
	s.mail.options, s.mail.buffer = l.options, 2
	return s
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	offered, err := decodeOffer(text)
	if err != nil {
		return nil, link.Path{}, err
	}
	memory, token := ring.Buffer.Memory(), sock.NewToken()
	req := request{GPU: gpuOf(memory), Nonce: rand.Text(), TokenHash: token.Hash(), Sparse: ring.Sparse}
	if ring.Borrowed() {
		req.Ring = borrowRing
	} else if err := checkZeroCopy(o, memory); err != nil {
		return nil, link.Path{}, err
	} else if ring.Buffer.File() == nil {
		return nil, link.Path{}, fmt.Errorf("this %s memory cannot be shared with another process", memory)
	}
	var r reply
	if err := join(ctx, req, &r); err != nil {
		return nil, link.Path{}, err
	}
	path := link.Path{Link: link.Local, Producer: r.Memory, Consumer: link.Mode(memory, link.IPC), Shared: ring.Borrowed()}
	switch {
	case path.Shared:
		path.Why = fmt.Sprintf("no copy: it reads the producer's ring in place, and may hold %d of its %d slots", ring.Layout.Slots, ring.SourceSlots)
	case path.ZeroCopy():
		path.Why = "one GPU-to-GPU copy on this host"
	case r.Memory != link.Host && r.Memory != link.IPC:
		return nil, link.Path{}, fmt.Errorf("the producer's local reply has the unknown mode %.32q", r.Memory)
	case o.RequireZeroCopy:
		return nil, link.Path{}, fmt.Errorf("%w: the producer's ring is in host memory", link.ErrNotZeroCopy)
	default:
		path.Why = "one copy on this host, with a ring in host memory"
	}
	conn, err := connect(ctx, offered, token)
	if err != nil {
		return nil, link.Path{}, err
	}
	receiver := &receiver{Conn: conn, ring: ring, spinner: newSpinner(conn, o), bell: newBell(conn), mailBuffer: 1}
	if err := receiver.share(ctx, req.Nonce); err != nil {
		conn.Close()
		return nil, link.Path{}, err
	}
	return receiver, path, nil
}

func decodeOffer(text json.RawMessage) (offered offer, err error) {
	if json.Unmarshal(text, &offered) != nil || !strings.HasPrefix(offered.Socket, socketPrefix) {
		return offered, errors.New("the producer's local offer has no socket")
	}
	return offered, nil
}

func connect(ctx context.Context, offered offer, token sock.Token) (*sock.Conn, error) {
	conn, err := sock.Dial(ctx, "unix", offered.Socket, sock.NoUpgrade, token, 2)
	if err != nil {
		return nil, fmt.Errorf("%w: containers must share a network namespace to use the local link", err)
	}
	return conn, nil
}

// share passes the ring and a new shared queue to the producer, and checks the producer's probe write. For a borrowed ring,
// it passes a lifeline instead, and nothing is written.
func (r *receiver) share(ctx context.Context, nonce string) error {
	ring := &r.ring
	data, file, err := hostmem.MapShared(queueSize(ring.Layout, ring.SideData.Size()))
	if err != nil {
		return err
	}
	defer file.Close()
	r.Defer(func() { _ = hostmem.Unmap(data) })
	r.queue = newSharedQueue(data, ring.Layout)
	first := ring.Buffer.File()
	if ring.Borrowed() {
		if first, err = newLifeline(ring.Buffer); err != nil {
			return err
		}
		defer first.Close()
	}
	if err := sendFiles(r.Conn, first, file); err != nil {
		return fmt.Errorf("%w: %w", link.ErrRejected, err)
	}
	if err := r.AwaitEstablished(ctx); err != nil || ring.Borrowed() {
		return err
	}
	if err := r.mapSignal(ctx); err != nil {
		return err
	}
	got := make([]byte, len(nonce))
	if err := gpu.Copy(gpu.WrapBytes(got).Span(), ring.Probe().Slice(0, len(got))); err != nil {
		return err
	}
	if !bytes.Equal(got, []byte(nonce)) {
		return errors.New("the producer's probe write did not reach the ring")
	}
	return nil
}
