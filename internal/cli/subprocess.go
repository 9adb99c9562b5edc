package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/stages"
)

// runSelf runs this program again with other arguments, and waits for it. The process does not get the user's NATS
// variables, which are for another server. If it fails, the error contains its log.
func runSelf(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var log bytes.Buffer
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, &log
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "NATS_") })
	defer endWithParent(cmd)()
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("`penstock %s` failed (%w):\n%s", strings.Join(args, " "), err, strings.TrimSpace(log.String()))
	}
	return nil
}

// runPair runs a producer and a consumer of a stream as two processes, and returns the consumer's report.
func runPair(ctx context.Context, url, stream string, producerArgs, consumerArgs []string) (report stages.ConsumerReport, err error) {
	shared := []string{stream, "--nats", url, "--timeout", "30s", "--quiet"} // the timeout ends a process that is left alone
	var text bytes.Buffer
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error {
		return runSelf(running, nil, nil, slices.Concat([]string{"produce"}, shared, producerArgs)...)
	})
	group.Go(func() error {
		return runSelf(running, nil, &text, slices.Concat([]string{"consume", "--report", "-"}, shared, consumerArgs)...)
	})
	err = group.Wait()
	if ctx.Err() != nil {
		return report, command.ErrInterrupted
	}
	if err == nil {
		err = json.Unmarshal(text.Bytes(), &report)
	}
	return report, err
}
