//go:build linux

package faults

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// recorderVariable has the test program run record in place of its tests.
const recorderVariable = "PENSTOCK_TEST_RECORDER"

// record stands in for `consumer STREAM -`, with the flags that these tests use, and returns its exit code. Unlike
// the command, it writes a new header for each format.
func record() int {
	link, policy, group := pflag.String("link", "", ""), pflag.String("policy", "", ""), pflag.String("group", "", "")
	url, report, memory := pflag.String("nats", "", ""), pflag.String("report", "", ""), pflag.String("memory", "", "")
	slots, follow := pflag.Int("slots", 0, ""), pflag.Bool("follow", false, "")
	pflag.Parse()
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	options := []stages.SubscribeOption{stages.OverLink(*link), stages.Group(*group), stages.Slots(*slots)}
	for option, chosen := range map[*stages.SubscribeOption]bool{
		new(stages.Drop()): *policy == "drop", new(stages.Latest()): *policy == "latest",
		new(stages.Follow()): *follow, new(stages.OnGPU(0)): *memory == "gpu",
	} {
		if chosen {
			options = append(options, *option)
		}
	}
	nc, err := stages.Connect(*url)
	if err != nil {
		slog.Error(err.Error())
		return 1
	}
	defer nc.Close()

	p, subscriber := pipeline.New("recorder"), stages.Subscribe(nc, pflag.Arg(0), options...)
	p.From(subscriber).Then(stages.ToHost()).To(y4mFrames{})
	terminated, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	context.AfterFunc(terminated, p.Drain)
	err = p.Run(context.Background())
	text, _ := json.Marshal(subscriber.Report()) // it cannot fail
	if err = errors.Join(err, os.WriteFile(*report, text, 0o600)); err == nil {
		return 0
	}
	slog.Error(err.Error())
	return either(errors.Is(err, stages.ErrFramesMissing), exitMissing, 1)
}

type y4mFrames struct{}

func (y4mFrames) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	header := y4mHeader(env.Inputs()[0].Format.Size)
	return func(_ context.Context, f pipeline.Frame) error {
		_, err := os.Stdout.Write(append([]byte(header+frameLine), f.Data().Bytes()...))
		header = ""
		return err
	}, nil
}
