package cli

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/cli/watch"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// site is the processes of `demo --watch`.
var site = []string{
	"producer demo.camera pattern:video --video-layout 1280x720:nv12 --fps 30",
	"consumer demo.camera",
	"consumer demo.camera --policy latest --process rgb:320x180:float16",
	"producer demo.radar pattern:radar --fps 10",
	"consumer demo.radar --process range-doppler,cfar",
}

// demoWatch streams a camera and a radar, and shows them on the page, until ctx ends.
func demoWatch(ctx context.Context, listen string, out io.Writer) error {
	server, err := natsd.StartPrivate("127.0.0.1", 0, slog.Default())
	if err != nil {
		return err
	}
	defer server.Shutdown()
	nc, err := nats.Connect(server.ClientURL(), nats.Timeout(natsclient.HandshakeTimeout))
	if err != nil {
		return err
	}
	defer nc.Close()
	listener, err := listenForWatch(listen)
	if err != nil {
		return err
	}
	defer listener.Close()

	fmt.Fprintf(out, "Streaming a simulated camera and radar between five processes. Join in, or look, with:\n"+
		"  consumer demo.camera --nats %[1]s\n  penstock ls --nats %[1]s\n\n", server.ClientURL())
	group, running := errgroup.WithContext(ctx)
	for _, line := range site {
		group.Go(func() error {
			cmd, err := selfCommand(running, append(strings.Fields(line), "--nats", server.ClientURL(), "--quiet")...)
			if err != nil {
				return err
			}
			var log bytes.Buffer
			cmd.Stderr = &log
			defer endWithParent(cmd)()
			err = cmd.Run()
			select {
			case <-running.Done():
			case <-time.After(time.Second): // Ctrl-C may have reached it first
				if err != nil {
					return fmt.Errorf("`%s` failed (%w):\n%s", line, err, strings.TrimSpace(log.String()))
				}
			}
			return nil
		})
	}
	console := newConsole(slog.LevelWarn)
	group.Go(func() error { return serveWatch(running, nc, listener, watch.Config{Log: console.Logger}, "", out) })
	if console.terminal {
		openBrowser("http://" + listener.Addr().String() + "/")
	}
	return group.Wait()
}

// openBrowser tries, where there is a desktop. The address has been printed anyway.
func openBrowser(url string) {
	opener := "open"
	if runtime.GOOS != "darwin" {
		if opener = "xdg-open"; os.Getenv("DISPLAY") == "" && os.Getenv("WAYLAND_DISPLAY") == "" {
			return
		}
	}
	go func() { _ = exec.Command(opener, url).Run() }()
}
