// Package bridge turns the two ends of a stream into calls that wait, for the C library.
//
// A pipeline calls its stages, but a C or Python program wants to do the calling. So each end runs a
// pipeline of two stages in the background, one of which trades frames with the caller.
package bridge

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/natsclient"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// ErrTimeout says that a call's time ran out. It has changed nothing, and may be made again.
var ErrTimeout = errors.New("timed out")

// A ArgumentError is an error in the caller's arguments.
type ArgumentError struct{ error }

// Mistaken returns a ArgumentError.
func Mistaken(format string, args ...any) error { return ArgumentError{fmt.Errorf(format, args...)} }

// An end is what a subscription and a publication have in common.
type end struct {
	flags  flag.FlagSet // the options, which are named as the commands' flags are
	nats   natsclient.Config
	level  slog.Level
	slots  int
	shared []stages.Option

	conn   *nats.Conn
	graph  *pipeline.Pipeline
	cancel context.CancelFunc
	done   chan struct{} // closed when the pipeline has returned
	err    error         // what it returned
}

func (e *end) register() {
	for _, s := range e.nats.Settings() {
		e.flags.StringVar(s.Value, s.Flag, "", "")
	}
	add := func(o stages.Option) { e.shared = append(e.shared, o) }
	e.toggle("tlsfirst", func() { e.nats.TLSFirst = true })
	e.flags.TextVar(&e.level, "log", slog.LevelWarn, "")
	e.number("slots", 1, gpuring.MaxSlots, func(n int) { e.slots = n })
	e.choice("link", []string{"auto", link.Local, link.RDMA, link.TCP}, func(v string) {
		if v != "auto" {
			add(stages.OverLink(v))
		}
	})
	requirements := map[string]stages.Option{"zero-copy": stages.RequireZeroCopy(), "encrypted": stages.RequireEncrypted()}
	e.choice("require", []string{"zero-copy", "encrypted"}, func(v string) { add(requirements[v]) })
	e.toggle("plaintext", func() { add(stages.Plaintext()) })
	e.text("device", func(v string) { add(stages.Card(v)) })
	e.number("gid_index", 0, 65535, func(n int) { add(stages.GIDIndex(n)) })
	e.number("traffic_class", 0, 255, func(n int) { add(stages.TrafficClass(n)) })
	e.number("connections", 1, tcplink.MaxConnections, func(n int) { add(stages.Connections(n)) })
	e.toggle("busy_poll", func() { add(stages.BusyPoll()) })
	e.seconds("timeout", func(d time.Duration) { add(stages.Timeout(d)) })
}

func (e *end) text(name string, set func(string)) {
	e.flags.Func(name, "", func(v string) error { set(v); return nil })
}

func (e *end) choice(name string, choices []string, set func(string)) {
	e.flags.Func(name, "", func(v string) error {
		for _, c := range choices {
			if strings.EqualFold(v, c) {
				set(c)
				return nil
			}
		}
		return fmt.Errorf("choose %s", strings.Join(choices, " or "))
	})
}

func (e *end) toggle(name string, set func()) {
	e.choice(name, []string{"true", "false"}, func(v string) {
		if v == "true" {
			set()
		}
	})
}

func (e *end) number(name string, least, most int, set func(int)) {
	e.flags.Func(name, "", func(v string) error {
		n, err := strconv.Atoi(v)
		if err != nil || n < least || n > most {
			return fmt.Errorf("give a whole number from %d to %d", least, most)
		}
		set(n)
		return nil
	})
}

func (e *end) seconds(name string, set func(time.Duration)) {
	e.flags.Func(name, "", func(v string) error {
		s, err := strconv.ParseFloat(v, 64)
		if err != nil || !(s >= 1e-3 && s <= 1e9) {
			return errors.New("give a number of seconds, from 0.001 to a billion")
		}
		set(time.Duration(s * float64(time.Second)))
		return nil
	})
}

// parse takes options of the form NAME=VALUE.
func (e *end) parse(stream string, options []string) error {
	if err := control.CheckName("stream", stream); err != nil {
		return ArgumentError{err}
	}
	for _, o := range options {
		name, value, ok := strings.Cut(o, "=")
		if !ok {
			return Mistaken("an option lacks its %q: write NAME=VALUE", "=") // it may be a secret, so it is not quoted
		}
		if e.flags.Lookup(name) == nil {
			var names []string
			e.flags.VisitAll(func(f *flag.Flag) { names = append(names, f.Name) })
			return Mistaken("there is no option %q: choose from %s", name, strings.Join(names, ", "))
		}
		if err := e.flags.Set(name, value); err != nil {
			return Mistaken("%s=%s: %w", name, control.Printable(value, 100), err)
		}
	}
	return nil
}

func (e *end) connect(role string, getenv func(string) string) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: e.level}))
	asOptions := strings.NewReplacer(" --", " ") // the advice names flags
	e.nats.Receiving = role == "consumer"
	options, err := e.nats.Options("penstock "+role, getenv, log)
	if err != nil {
		return Mistaken("%s", asOptions.Replace(" " + err.Error())[1:])
	}
	if e.conn, err = e.nats.Dial(options); err != nil {
		return errors.New(asOptions.Replace(e.nats.Explain(err).Error()))
	}
	e.graph, e.done = pipeline.New(role, pipeline.WithLogger(log)), make(chan struct{})
	return nil
}

func (e *end) start() {
	var ctx context.Context
	ctx, e.cancel = context.WithCancel(context.Background())
	go func() {
		defer close(e.done)
		defer e.conn.Close()
		if err := e.graph.Run(ctx); ctx.Err() == nil {
			e.err = err
		}
	}()
}

// await waits for the pipeline to return.
func (e *end) await(timeout time.Duration) error {
	ctx, cancel := within(context.Background(), timeout)
	defer cancel()
	select {
	case <-e.done:
	case <-ctx.Done():
	}
	if !closed(e.done) {
		return ErrTimeout
	}
	return e.err
}

// within returns a context that ends after the timeout, unless that is negative.
func within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout < 0 {
		return ctx, func() {}
	}
	return context.WithTimeoutCause(ctx, timeout, ErrTimeout)
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
