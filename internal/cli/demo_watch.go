package cli

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/watch"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// demoProcesses holds the command lines that `demo --watch` runs.
var demoProcesses = []string{
	"produce demo.camera pattern:video --video-layout 1280x720:nv12 --fps 30",
	"consume demo.camera",
	"consume demo.camera --policy latest --process rgb:320x180:float16",
	"produce demo.radar pattern:radar --fps 10",
	"consume demo.radar --process range-doppler,cfar",
}

// demoWatch streams a camera and a radar, and shows them on the page, until ctx ends.
func demoWatch(ctx context.Context, url, listen string) error {
	nc, err := nats.Connect(url, nats.Timeout(natsclient.HandshakeTimeout))
	if err != nil {
		return err
	}
	defer nc.Close()
	listener, err := listenForWatch(listen)
	if err != nil {
		return err
	}
	defer listener.Close()

	fmt.Printf("Streaming a simulated camera and radar between five processes. To join or list the streams, run:\n"+
		"  penstock consume demo.camera --nats %[1]s\n  penstock ls --nats %[1]s\n\n", url)
	group, running := errgroup.WithContext(ctx)
	for _, line := range demoProcesses {
		group.Go(func() error {
			err := runSelf(running, nil, nil, append(strings.Fields(line), "--nats", url, "--quiet")...)
			select {
			case <-running.Done():
				return nil
			case <-time.After(time.Second): // Ctrl-C may have reached the child before this process
				return err
			}
		})
	}
	console := command.NewConsole(slog.LevelWarn)
	group.Go(func() error { return serveWatch(running, nc, listener, watch.Config{Log: console.Logger}, "") })
	if console.Terminal {
		openBrowser("http://" + listener.Addr().String() + "/")
	}
	return group.Wait()
}

// openBrowser opens the URL if there is a desktop. A failure does not matter, as the URL has been printed.
func openBrowser(url string) {
	opener := "open"
	if runtime.GOOS != "darwin" {
		opener = "xdg-open"
		if os.Getenv("DISPLAY") == "" && os.Getenv("WAYLAND_DISPLAY") == "" {
			return
		}
	}
	go func() { _ = exec.Command(opener, url).Run() }()
}
