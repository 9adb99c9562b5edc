package e2e

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestAPeersEscapeCodesDoNotReachTheTerminal(t *testing.T) {
	t.Parallel()
	const codes = "\x1b]0;x\a\u009b2J\r"
	odd := func(names ...string) map[string]string {
		attrs := map[string]string{"width": "2", "height": "2", "pixels": "mono", "depth": "8"}
		for _, name := range names {
			attrs[name] = codes
		}
		return attrs
	}
	for _, c := range []struct {
		format pipeline.Format
		args   []string
		says   string
	}{
		{pipeline.Format{Kind: codes}, []string{"--process", "rgb"}, `sends "\x1b]0;x\a\u009b2J\r" uint8[4]`},
		{pipeline.Format{Type: codes}, []string{"--process", "range-doppler"}, `sends "\x1b]0;x\a\u009b2J\r"[4]`},
		{pipeline.Format{Kind: "video", Attrs: odd("pixels")}, []string{"--process", "rgb"}, `\x1b]0;x`},
		{pipeline.Format{Kind: "video", Attrs: odd("matrix")}, []string{"--process", "rgb"}, `\x1b]0;x`},
		{pipeline.Format{Kind: "iq", Attrs: odd("sample_rate")}, []string{"--process", "spectrum"}, `\x1b]0;x`},
		{pipeline.Format{Clock: codes}, nil, "the producer was lost"},
	} {
		url := proctest.NATS(t)
		nc := proctest.Connect(t, url)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error)
		go func() {
			done <- pipelinetest.Into(ctx, pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
				return errors.Join(pipelinetest.Feed(c.format, []byte("abcd")).Produce(ctx, env), errors.New(codes))
			}), proctest.Publish(t, nc, "s"))
		}()
		if log := proctest.Consumer(t, url, append(c.args, "s")...).Start().Exits(1, c.says).Log(); strings.ContainsAny(log, "\x1b\a\u009b\r") {
			t.Errorf("%+q reached the terminal: %q", c.args, log)
		}
		cancel()
		<-done
		nc.Close()
	}
}
