package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/telemetry"
	"github.com/penstock-go/penstock/internal/cli/watch"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/host/sockowner"
)

const watchPort = "7470"

func watchCommand() *cobra.Command {
	var f *command.Flags
	var listen, metrics string
	var page watch.Config
	cmd := &cobra.Command{
		Use:   "watch [STREAM...]",
		Short: "Show the live streams, and where their time goes, in a browser",
		Long: "Watch serves a web page that shows every stream on a NATS server, or the streams that you name. It shows who sends\n" +
			"to whom, the rates, drops and latency of the last ten minutes, the slowest frames, and the bottleneck.\n" +
			"The page is served on loopback, to this user only. From another machine, reach it with `ssh -L " + watchPort + ":localhost:" + watchPort + " HOST`.",
		Example: "  penstock watch\n  penstock watch --traces http://localhost:16686/trace/{id} --metrics 9464",
		RunE: command.Action(func(names []string) error {
			u, err := url.Parse(page.Traces)
			if page.Traces != "" && (err != nil || u.Scheme != "http" && u.Scheme != "https" || !strings.Contains(page.Traces, "{id}")) {
				return command.Usagef("--traces %s: give a URL with {id} in it, such as http://localhost:16686/trace/{id}", page.Traces)
			}
			listener, err := listenForWatch(listen)
			if err != nil {
				return err
			}
			defer listener.Close()
			ctx, _ := command.Interrupts()
			page.Streams, page.Log = names, command.NewConsole(slog.LevelInfo).Logger
			nc, err := dialForStatus(f, "penstock watch", names, page.Log)
			if err != nil {
				return err
			}
			defer nc.Close()
			return serveWatch(ctx, nc, listener, page, metrics)
		}),
	}
	f = command.NewFlags(cmd)
	f.StringVar(&listen, "listen", "", "serve the page on this loopback `[HOST:]PORT`; by default "+watchPort+", or any free port if that is taken")
	f.StringVar(&page.Traces, "traces", "", "link each trace ID to this `URL`, in which {id} is replaced by the ID")
	f.Metrics(&metrics)
	f.Options(config.NATSOptions...)
	return cmd
}

// listenForWatch listens only on loopback, as the page has no password and can show the frames.
func listenForWatch(address string) (net.Listener, error) {
	if address == "" {
		l, err := net.Listen("tcp", "127.0.0.1:"+watchPort)
		if errors.Is(err, syscall.EADDRINUSE) {
			return net.Listen("tcp", "127.0.0.1:0")
		}
		return l, err
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host, port = "", address
	}
	if host == "" {
		host = "127.0.0.1"
	}
	if !watch.IsLoopback(host) {
		return nil, command.Usagef("--listen %s: the page has no password, so it is served only on loopback: reach it with ssh -L", address)
	}
	l, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, command.Usagef("--listen %s: %w: give a free PORT, or 0 for any", address, err)
	}
	return l, nil
}

// ownUserOnly keeps the host's other users out, as the page shows frames with this user's NATS credentials.
// A forwarded connection belongs to the user who logged in with ssh -L.
func ownUserOnly(page http.Handler, log *slog.Logger) http.Handler {
	if !sockowner.Supported {
		log.Warn("this system does not say who owns a socket, so every user of this host can open the page")
		return page
	}
	return http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if err := r.Context().Value(peerCheck{}).(func() error)(); err != nil {
			http.Error(out, "This page is only for the user who runs `penstock watch`, and for root: "+err.Error(), http.StatusForbidden)
			return
		}
		page.ServeHTTP(out, r)
	})
}

type peerCheck struct{}

// withPeerCheck adds a function that checks the connection's owner. The check runs once, on the first request.
func withPeerCheck(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, peerCheck{}, sync.OnceValue(func() error { return sockowner.CheckPeer(c.LocalAddr(), c.RemoteAddr()) }))
}

// serveWatch serves the page until ctx ends.
func serveWatch(ctx context.Context, nc *nats.Conn, listener net.Listener, page watch.Config, metrics string) error {
	page.Histograms = metrics != ""
	w, err := watch.Start(nc, page)
	if err != nil {
		return err
	}
	defer w.Close()
	if metrics != "" {
		t, err := command.StartTelemetry(telemetry.Config{Service: "penstock-watch", Log: page.Log, Listen: metrics, Ends: w.Ends, Remote: true})
		if err != nil {
			return err
		}
		defer t.Stop()
	}
	server := &http.Server{Handler: ownUserOnly(w, page.Log), ConnContext: withPeerCheck, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	fmt.Printf("Watching at http://%s/ (Ctrl-C stops)\n", listener.Addr())
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}
