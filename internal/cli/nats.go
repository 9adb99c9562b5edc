package cli

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
)

// natsFlags says how to reach NATS.
type natsFlags struct {
	natsclient.Config
	ignoreEnvironment bool
}

// register leaves the variables out of the defaults, or --help would print secrets.
func (f *natsFlags) register(fs *pflag.FlagSet) {
	for _, s := range f.Settings() {
		fs.StringVar(s.Value, s.Flag, "", s.Help+" ($"+s.Variable+")")
	}
	fs.BoolVar(&f.TLSFirst, "tlsfirst", false, "start TLS before NATS's greeting")
}

func (f *natsFlags) options(name string, log *slog.Logger) ([]nats.Option, error) {
	getenv := os.Getenv
	if f.ignoreEnvironment {
		getenv = func(string) string { return "" }
	}
	options, err := f.Options(name, getenv, log)
	if _, mistake := errors.AsType[natsclient.ArgumentError](err); mistake {
		err = usageError("%w", err)
	}
	return options, err
}

// An absence says what to do if no URL was given, and there is no server at the default one.
type absence int

const (
	embedServer absence = iota
	awaitServer         // which a producer on this host may be about to embed
)

const awaitServerFor = 30 * time.Second

// connect returns a connection, and the function that closes it and any embedded server.
func (f *natsFlags) connect(ctx context.Context, name string, absent absence, patience time.Duration, log *slog.Logger) (*nats.Conn, func(), error) {
	embedded := &natsd.Embedded{Log: log}
	embed := func() {
		if absent == embedServer && f.URL == "" {
			embedded.Start()
		}
	}
	f.TakeOver = embed
	options, err := f.options(name, log)
	if err != nil {
		return nil, nil, err
	}
	nc, err := f.Dial(options)
	if f.URL == "" && natsclient.IsAbsent(err) {
		if absent == awaitServer {
			log.Info("no NATS server yet: waiting for a producer on this host to start one", "url", f.Address())
		}
		deadline := time.Now().Add(cmp.Or(patience, awaitServerFor))
		for natsclient.IsAbsent(err) && ctx.Err() == nil && time.Now().Before(deadline) {
			embed() // each time, as another producer's server may have come and gone
			if nc, err = f.Dial(options); err != nil {
				time.Sleep(100 * time.Millisecond)
			}
		}
	}
	if err != nil {
		embedded.Close()
		return nil, nil, f.Explain(err)
	}
	return nc, func() { nc.Close(); embedded.Close() }, nil
}
