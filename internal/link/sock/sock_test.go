package sock

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1")) // the fuzzer's
}

// A script is a socket whose peer has said all that it will.
type script struct {
	net.Conn
	said *bytes.Reader
}

func (s script) Read(b []byte) (int, error)     { return s.said.Read(b) }
func (script) Write(b []byte) (int, error)      { return len(b), nil }
func (script) Close() error                     { return nil }
func (script) SetDeadline(time.Time) error      { return nil }
func (script) SetWriteDeadline(time.Time) error { return nil }

func scripted(said []byte) *Conn {
	c := newConn(1)
	c.adopt(0, script{said: bytes.NewReader(said)})
	return c
}

func framed(b []byte, text string) []byte {
	return append(binary.LittleEndian.AppendUint16(b, uint16(len(text))), text...)
}

type recorder struct {
	messages []byte // framed again
	broken   chan error
}

func (r *recorder) Message(m []byte) { r.messages = framed(r.messages, string(m)) }
func (r *recorder) Broken(err error) { r.broken <- err }

// Only the exact hello gets a socket in, and nothing after it is consumed.
func FuzzHello(f *testing.F) {
	token := strings.Repeat("T", tokenSize)
	for _, hello := range []string{magic + "\x01" + token + "more", magic + "\x02" + token, magic + "\x00" + token[1:] + "U", magic, "GET /", ""} {
		f.Add([]byte(hello))
	}
	f.Fuzz(func(t *testing.T, said []byte) {
		g := &Listener{upgrade: NoUpgrade, expected: map[string]*Conn{}}
		c, err := g.Expect(2, Token(token).Hash())
		testenv.NoError(t, err)
		defer c.Close()
		right := bytes.HasPrefix(said, []byte(magic+"\x00"+token)) || bytes.HasPrefix(said, []byte(magic+"\x01"+token))
		socket := script{said: bytes.NewReader(said)}
		err = g.admit(context.Background(), socket)
		if right != (err == nil) || right != (c.missing == 1) || right && socket.said.Len() != len(said)-len(magic)-helloSize {
			t.Fatalf("got %v, with %d sockets missing and %d bytes left", err, c.missing, socket.said.Len())
		}
		if g.admit(context.Background(), script{said: bytes.NewReader(said)}) == nil {
			t.Fatal("the same hello worked again")
		}
	})
}

// Messages are passed on whole and in order, up to the first that is too long or cut short.
func FuzzMessages(f *testing.F) {
	f.Add(framed(framed(framed(nil, "one"), ""), strings.Repeat("x", flow.MaxMessage)))
	f.Add(framed(framed(nil, "one"), strings.Repeat("x", flow.MaxMessage+1)))
	f.Add(framed(nil, "cut short")[:5])
	f.Fuzz(func(t *testing.T, said []byte) {
		c, r := scripted(said), &recorder{broken: make(chan error, 1)}
		c.Start(r)
		err := <-r.broken
		c.Close()
		rest, ok := bytes.CutPrefix(said, r.messages)
		if !ok {
			t.Fatalf("it passed on %q", r.messages)
		}
		if len(rest) >= 2 {
			n := int(binary.LittleEndian.Uint16(rest))
			if tooLong := n > flow.MaxMessage; tooLong != errors.Is(err, flow.ErrProtocol) || !tooLong && len(rest) >= 2+n {
				t.Fatalf("it stopped at a message of %d bytes, with %d left: %v", n, len(rest), err)
			}
		}
	})
}

// Only an empty answer is a yes, and a no is bounded.
func FuzzAnswer(f *testing.F) {
	f.Add(framed(nil, ""))
	f.Add(framed(nil, "no room"))
	f.Add(framed(nil, strings.Repeat("x", 60000)))
	f.Fuzz(func(t *testing.T, said []byte) {
		c := scripted(said)
		defer c.Close()
		err := c.AwaitEstablished(context.Background())
		if bytes.HasPrefix(said, []byte{0, 0}) != (err == nil) || err != nil && len(err.Error()) > flow.MaxMessage+100 {
			t.Fatalf("got %v", err)
		}
	})
}

// connected returns both ends of a connection of two sockets, after calling before with the listener's address.
func connected(t *testing.T, refused func(string, error), before func(address string)) (producer, consumer *Conn) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.NoError(t, err)
	g, token := NewListener(l, NoUpgrade, refused), NewToken()
	t.Cleanup(func() { g.Close() })
	before(l.Addr().String())
	if producer, err = g.Expect(2, token.Hash()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { producer.Close() })
	if consumer, err = Dial(t.Context(), "tcp", l.Addr().String(), NoUpgrade, token, 2); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { consumer.Close() })
	testenv.NoError(t, producer.Establish(t.Context(), func() error { return nil }))
	return producer, consumer
}

func TestANewSocketDisplacesTheOldestSilentOne(t *testing.T) {
	usual := helloTimeout
	t.Cleanup(func() { helloTimeout = usual }) // after the listener has closed
	helloTimeout = time.Hour
	var silent []net.Conn
	refusals := make(chan error, 2*maxPending)
	connected(t, func(_ string, reason error) { refusals <- reason }, func(address string) {
		for range maxPending {
			socket, err := net.Dial("tcp", address)
			testenv.NoError(t, err)
			t.Cleanup(func() { socket.Close() })
			silent = append(silent, socket)
		}
	})
	if _, err := silent[0].Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the oldest reads %v", err)
	}
	if err := <-refusals; !errors.Is(err, errTooManyPending) {
		t.Errorf("it was refused because %v", err)
	}
}
