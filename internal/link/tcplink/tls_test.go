package tcplink

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"net"
	"testing"

	"github.com/penstock-go/penstock/internal/base/tlspin"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A proxied socket's peer seems to be at another address.
type proxied struct {
	net.Conn
	peer string
}

func (p proxied) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(p.peer)} }

func TestASocketIsPlaintextOnlyIfBothEndsAllowIt(t *testing.T) {
	type end struct {
		options link.Options
		sees    string
		allows  bool
	}
	ends := []end{
		{link.Options{}, "127.0.0.1", true}, {link.Options{}, "::1", true},
		{link.Options{}, "192.0.2.1", false}, {link.Options{}, "fe80::1", false},
		{link.Options{Plaintext: true}, "192.0.2.1", true},
		{link.Options{RequireEncrypted: true}, "127.0.0.1", false},
	}
	own, err := ownIdentity()
	testenv.NoError(t, err)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.NoError(t, err)
	defer l.Close()
	for _, producer := range ends {
		for _, consumer := range ends {
			near, err := net.Dial("tcp", l.Addr().String())
			far, accepting := l.Accept()
			testenv.NoError(t, errors.Join(err, accepting))
			served := make(chan error)
			go func() {
				_, err := upgrade(ruleOf(producer.options), tls.Server, own.config)(proxied{far, producer.sees})
				served <- err
			}()
			socket, err := upgrade(ruleOf(consumer.options), tls.Client, tlspin.Client(own.public))(proxied{near, consumer.sees})
			s, encrypted := socket.(*tlsSocket)
			if err := errors.Join(err, <-served, near.Close(), far.Close()); err != nil || encrypted == (producer.allows && consumer.allows) {
				t.Errorf("from %+v to %+v, encrypted is %v: %v", producer, consumer, encrypted, err)
			} else if encrypted && s.ConnectionState().Version != tls.VersionTLS13 {
				t.Errorf("the version is %s", tls.VersionName(s.ConnectionState().Version))
			}
		}
	}
}

func TestTheConsumerTrustsOnlyTheKeyFromItsJoin(t *testing.T) {
	// The producer's rule binds the consumer, which by itself would allow plaintext.
	p := linktest.NewPair(t, linktest.Setup{Kind: Kind, Producer: link.Options{RequireEncrypted: true}}, 2, 64)
	offered, err := json.Marshal(p.Listener.Offer())
	other, _, generating := ed25519.GenerateKey(nil)
	testenv.NoError(t, errors.Join(err, generating))
	for _, key := range []ed25519.PublicKey{other, nil} {
		join := func(_ context.Context, _, into any) error {
			*into.(*reply) = reply{Connections: 1, Memory: link.Host, Key: key}
			return nil
		}
		if _, _, err := dial(t.Context(), offered, join, p.Ring, link.Options{Plaintext: true}); !errors.Is(err, tlspin.ErrWrongKey) {
			t.Errorf("with the key %x: %v", key, err)
		}
	}
}
