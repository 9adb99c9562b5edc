// Package locallink carries frames between two processes on one Linux host.
//
// The consumer passes its ring to the producer as a file descriptor, and a frame is one copy into
// it, made by the producer. So between GPU rings the consumer gives the GPU no work, and the link
// causes no switch between the two processes' contexts. Descriptors go through a second shared
// mapping, the board, and a socket wakes the consumer only if it has gone to sleep.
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

	"golang.org/x/sys/unix"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/sock"
)

// Kind is the local link. A producer cannot be made to give up its mapping, so it is unfenced.
var Kind = link.Kind{Name: link.Local, Listen: listen, Dial: dial, Unfenced: true}

const socketPrefix = "@penstock-"

type offer struct {
	Socket string `json:"socket"`
}

type request struct {
	GPU       string `json:"gpu,omitempty"` // the UUID of the GPU that holds the ring, if one does
	Nonce     string `json:"nonce"`         // for the probe write
	TokenHash string `json:"token_sha256"`
}

type reply struct {
	Memory string `json:"memory"`
}

func checkZeroCopy(o link.Options, m gpu.Memory) error {
	if o.RequireZeroCopy && !m.OnDevice() {
		return fmt.Errorf("%w: the local link is zero-copy only between GPU rings, and this one is in %s memory", link.ErrNotZeroCopy, m)
	}
	return nil
}

type listener struct {
	*sock.Gate
	socket  string
	source  link.Source
	options link.Options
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
	return &listener{sock.NewGate(l, sock.NoUpgrade, o.Refused), socket, source, o}, nil
}

func (l *listener) Offer() any { return offer{l.socket} }

func (l *listener) Accept(text json.RawMessage, layout gpuring.Layout) (link.Sender, any, error) {
	var r request
	if err := json.Unmarshal(text, &r); err != nil || r.Nonce == "" || len(r.Nonce) > link.ProbeSize {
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
	from := l.source.Buffer.Memory()
	return &sender{Conn: conn, from: from, request: r, ring: link.Ring{Layout: layout}}, reply{link.Mode(from, link.IPC)}, nil
}

func dial(ctx context.Context, text json.RawMessage, join link.Join, ring link.Ring, o link.Options) (link.Receiver, link.Path, error) {
	var offered offer
	memory := ring.Buffer.Memory()
	if json.Unmarshal(text, &offered) != nil || !strings.HasPrefix(offered.Socket, socketPrefix) {
		return nil, link.Path{}, errors.New("the producer's local offer has no socket")
	}
	if err := checkZeroCopy(o, memory); err != nil {
		return nil, link.Path{}, err
	}
	if ring.Buffer.File() == nil {
		return nil, link.Path{}, fmt.Errorf("this %s memory cannot be shared with another process", memory)
	}
	token := sock.NewToken()
	ask := request{Nonce: rand.Text(), TokenHash: token.Hash()}
	if memory.OnDevice() {
		ask.GPU = memory.Device().Info().UUID
	}
	var r reply
	if err := join(ctx, ask, &r); err != nil {
		return nil, link.Path{}, err
	}
	path := link.Path{Link: link.Local, Producer: r.Memory, Consumer: link.Mode(memory, link.IPC)}
	switch {
	case path.ZeroCopy():
		path.Why = "one GPU-to-GPU copy on this host"
	case r.Memory != link.Host && r.Memory != link.IPC:
		return nil, link.Path{}, fmt.Errorf("the producer's local reply names %.32q memory", r.Memory)
	case o.RequireZeroCopy:
		return nil, link.Path{}, fmt.Errorf("%w: the producer's ring is in host memory", link.ErrNotZeroCopy)
	default:
		path.Why = "one copy on this host, with a ring in host memory"
	}
	conn, err := sock.Dial(ctx, "unix", offered.Socket, sock.NoUpgrade, token, 2)
	if err != nil {
		return nil, link.Path{}, fmt.Errorf("%w: containers must share a network namespace to use the local link", err)
	}
	receiver := &receiver{Conn: conn, layout: ring.Layout, busyPoll: o.BusyPoll}
	if err := receiver.share(ctx, ring, ask.Nonce); err != nil {
		conn.Close()
		return nil, link.Path{}, err
	}
	return receiver, path, nil
}

// share hands the producer the ring and a new board, and checks its probe write.
func (r *receiver) share(ctx context.Context, ring link.Ring, nonce string) error {
	data, file, err := hostmem.MapShared(boardSize(ring.Layout))
	if err != nil {
		return err
	}
	defer file.Close()
	r.Defer(func() { _ = hostmem.Unmap(data) })
	r.board = newBoard(data)
	rights := unix.UnixRights(int(ring.Buffer.File().Fd()), int(file.Fd()))
	if _, _, err := r.Sockets[1].(*net.UnixConn).WriteMsgUnix([]byte{0}, rights, nil); err != nil {
		return fmt.Errorf("%w: %w", link.ErrTurnedAway, err)
	}
	if err := r.Answered(ctx); err != nil {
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

// A board is the memory through which the producer announces frames. Its two counters have a cache
// line each. The descriptor of transfer n is entry n modulo the depth: no more grants are ever open.
type board struct {
	posted      *uint64 // transfers that are in their slots; the producer's to write
	sleeping    *uint64 // set by the consumer before it waits on the socket, and cleared by its waker
	descriptors []byte
}

const boardHeader = 256

func boardSize(l gpuring.Layout) int { return boardHeader + l.Slots*flow.DescriptorSize }

func newBoard(data []byte) board {
	words := hostmem.Words(data[:boardHeader])
	return board{&words[0], &words[16], data[boardHeader:]}
}

func (b board) descriptor(transfer uint64) []byte {
	return b.descriptors[transfer%uint64(len(b.descriptors)/flow.DescriptorSize)*flow.DescriptorSize:]
}

func (b board) count() uint64 { return atomic.LoadUint64(b.posted) }
