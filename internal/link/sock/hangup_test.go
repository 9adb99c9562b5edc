package sock

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestSetUpEndsWhenADataSocketDiesAndTheFirstLives(t *testing.T) {
	for name, linger := range map[string]int{"reset": 0, "closed": -1} {
		t.Run(name, func(t *testing.T) {
			l := testenv.Must(net.Listen("tcp", "127.0.0.1:0"))
			defer l.Close()
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			c := testenv.Must(Dial(ctx, "tcp", l.Addr().String(), func(s net.Conn) (net.Conn, error) { return s, nil }, NewToken(), 3))
			defer c.Close()
			for range 3 {
				socket, hello := testenv.Must(l.Accept()).(*net.TCPConn), make([]byte, len(magic)+helloSize)
				defer socket.Close()
				testenv.Must(io.ReadFull(socket, hello))
				if hello[len(magic)] == 2 {
					testenv.NoError(t, errors.Join(socket.SetLinger(linger), socket.Close()))
				}
			}
			if err := c.AwaitEstablished(ctx); !errors.Is(err, link.ErrRejected) || ctx.Err() != nil {
				t.Errorf("set-up ended with %v", err)
			}
		})
	}
}
