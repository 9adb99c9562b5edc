package tcplink

import (
	"context"
	"encoding/json"
	"errors"
	"testing"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/linktest"
	"github.com/penstock-go/penstock/internal/link/sock"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A join gets a bounded number of sockets, or is refused.
func FuzzRequest(f *testing.F) {
	token := `"token_sha256":"` + sock.NewToken().Hash() + `"`
	for _, text := range []string{`{"connections":2,` + token + `}`, `{"connections":1e9,` + token + `}`, `{"connections":-1}`, `{"connections":1,"token_sha256":""}`} {
		f.Add([]byte(text))
	}
	p := linktest.NewPair(f, linktest.Setup{Kind: Kind}, 2, 64)
	f.Fuzz(func(t *testing.T, text []byte) {
		s, answer, err := p.Listener.Accept(text, p.Ring.Layout)
		if err != nil {
			return
		}
		defer s.Close()
		var r request
		if n := len(s.(*sender).Sockets); n < 2 || n > 1+MaxConnections || answer.(reply).Connections != n-1 || json.Unmarshal(text, &r) != nil || len(r.TokenHash) != 64 {
			t.Fatalf("it waits for %d sockets, and answers %+v", n, answer)
		}
	})
}

// The consumer dials only after a reply that it can use. Its context has ended, so no dial goes out.
func FuzzReply(f *testing.F) {
	for _, text := range []string{`{"connections":2,"memory":"host"}`, `{"connections":1000000,"memory":"host"}`, `{"connections":1,"memory":"ipc"}`} {
		f.Add([]byte(text))
	}
	p := linktest.NewPair(f, linktest.Setup{Kind: Kind}, 2, 64)
	offered, err := json.Marshal(p.Listener.Offer())
	testenv.NoError(f, err)
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	f.Fuzz(func(t *testing.T, text []byte) {
		var r reply
		usable := json.Unmarshal(text, &r) == nil && r.Connections >= 1 && r.Connections <= MaxConnections && (r.Memory == link.Host || r.Memory == link.Staged)
		_, _, err := dial(ctx, offered, func(_ context.Context, _, into any) error { return json.Unmarshal(text, into) }, p.Ring, link.Options{})
		if err == nil || errors.Is(err, context.Canceled) != usable {
			t.Fatalf("the reply %+v gave %v", r, err)
		}
	})
}
