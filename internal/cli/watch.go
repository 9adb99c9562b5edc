package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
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

	"github.com/penstock-go/penstock/internal/cli/telemetry"
	"github.com/penstock-go/penstock/internal/cli/watch"
	"github.com/penstock-go/penstock/internal/host/sockowner"
)

func init() { subcommands = append(subcommands, watchCommand) }

const watchPort = "7470"

func watchCommand() *cobra.Command {
	var server natsFlags
	var listen, metrics string
	var config watch.Config
	cmd := &cobra.Command{
		Use:   "watch [STREAM...]",
		Short: "Show the live streams, and where their time goes, in a browser",
		Long: "Watch serves a page on loopback, to this user only, that shows every stream on a NATS server, or those named: who sends to whom,\n" +
			"rates, drops and latency over the last ten minutes, the slowest frames, and the bottleneck. From another\n" +
			"machine, reach it with `ssh -L " + watchPort + ":localhost:" + watchPort + " HOST`.",
		Example: "  penstock watch\n  penstock watch --traces http://localhost:16686/trace/{id} --metrics 9464",
		RunE: action(func(cmd *cobra.Command, names []string) error {
			if u, err := url.Parse(config.Traces); config.Traces != "" &&
				(err != nil || u.Scheme != "http" && u.Scheme != "https" || !strings.Contains(config.Traces, "{id}")) {
				return usageError("--traces %s: give a URL with {id} in it, such as http://localhost:16686/trace/{id}", config.Traces)
			}
			listener, err := listenForWatch(listen)
			if err != nil {
				return err
			}
			defer listener.Close()
			ctx, _ := interrupts()
			config.Streams, config.Log = names, newConsole(slog.LevelInfo).Logger
			nc, err := dialForStatus(&server, "watch", names, config.Log)
			if err != nil {
				return err
			}
			defer nc.Close()
			return serveWatch(ctx, nc, listener, config, metrics, cmd.OutOrStdout())
		}),
	}
	fs := cmd.Flags()
	fs.SortFlags = false
	fs.StringVar(&listen, "listen", "", "the page's `[HOST:]PORT`, on loopback; by default "+watchPort+", or any if that is taken")
	fs.StringVar(&config.Traces, "traces", "", "link trace ids to this `URL`, in which {id} stands for one")
	registerMetrics(fs, &metrics)
	server.register(fs)
	return cmd
}

// listenForWatch keeps to loopback, as the page has no password and can show the frames.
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
		return nil, usageError("--listen %s: the page has no password, so it is served only on loopback: reach it with ssh -L", address)
	}
	l, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, usageError("--listen %s: %w: give a free PORT, or 0 for any", address, err)
	}
	return l, nil
}

// ownUserOnly keeps the host's other users out, as the page shows frames with this user's NATS credentials.
// A forwarded connection belongs to the user who logged in by ssh.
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

// withPeerCheck has a connection's owner looked up once, on its first request.
func withPeerCheck(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, peerCheck{}, sync.OnceValue(func() error { return sockowner.CheckPeer(c.LocalAddr(), c.RemoteAddr()) }))
}

// serveWatch serves the page until ctx ends.
func serveWatch(ctx context.Context, nc *nats.Conn, listener net.Listener, config watch.Config, metrics string, out io.Writer) error {
	config.Histograms = metrics != ""
	w, err := watch.Start(nc, config)
	if err != nil {
		return err
	}
	defer w.Close()
	if metrics != "" {
		t, err := startTelemetry(telemetry.Config{Service: "penstock-watch", Log: config.Log, Listen: metrics, Ends: w.Ends, Others: true})
		if err != nil {
			return err
		}
		defer t.Stop()
	}
	server := &http.Server{Handler: ownUserOnly(w, config.Log), ConnContext: withPeerCheck, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	fmt.Fprintf(out, "Watching at http://%s/ (Ctrl-C stops)\n", listener.Addr())
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}
