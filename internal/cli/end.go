package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// An end is what the producer and the consumer have in common.
type end struct {
	linkFlags
	nats     natsFlags
	frames   uint64
	duration time.Duration
	timeout  time.Duration
	report   string
	graph    string
	metrics  string
	verify   bool
	quiet    bool

	// Set by prepare.
	stream                string
	console               *console
	gpu                   *gpu.Device // nil for a ring in host memory
	shared                []stages.Option
	drain, abort          context.Context
	closers               []func() error
	files                 outfile.Set       // its inputs are noted before prepare
	reportFile, graphFile *outfile.Document // nil if not asked for
}

func (e *end) register(fs *pflag.FlagSet) {
	fs.SortFlags = false
	e.linkFlags.register(fs)
	fs.Uint64Var(&e.frames, "frames", 0, "stop after `N` frames")
	fs.DurationVar(&e.duration, "duration", 0, "stop this `TIME` after the first frame, such as 10s")
	fs.DurationVar(&e.timeout, "timeout", 0, "fail after this `TIME` without a peer, such as 30s")
	fs.StringVar(&e.report, "report", "", "write the summary to `FILE` as JSON; - is standard output")
	fs.StringVar(&e.graph, "graph", "", "at the end, write the pipeline to `FILE` as a Mermaid graph, with its memories and copies")
	registerMetrics(fs, &e.metrics)
	fs.BoolVarP(&e.quiet, "quiet", "q", false, "log only warnings and errors")
	e.nats.register(fs)
}

// prepare checks all that can be checked before a peer is troubled.
func (e *end) prepare(stream string) (err error) {
	if err := control.CheckName("stream", stream); err != nil {
		return usageError("%w", err)
	}
	if e.flags.Changed("frames") && e.frames == 0 {
		return usageError("--frames 0: it must be at least 1")
	}
	if e.timeout < 0 || e.duration < 0 {
		return usageError("--timeout and --duration cannot be negative")
	}
	if e.graph == "-" {
		return usageError("--graph -: name a file")
	}
	if e.reportFile, err = e.files.Document("--report", e.report, reportKind); err != nil {
		return err
	}
	if e.graphFile, err = e.files.Document("--graph", e.graph, graphKind); err != nil {
		return err
	}
	level := slog.LevelInfo
	if e.quiet {
		level = slog.LevelWarn
	}
	e.stream, e.console = stream, newConsole(level)
	if e.shared, err = e.options(); err != nil {
		return err
	}
	e.shared = append(e.shared, stages.Timeout(e.timeout))
	e.drain, e.abort = interrupts()
	e.gpu, err = e.device(e.console.Logger)
	return err
}

// awaitingFIFO returns the context for a wait until another program opens a FIFO, which is a peer like any other.
func (e *end) awaitingFIFO() (context.Context, context.CancelFunc) {
	if e.timeout == 0 {
		return context.WithCancel(e.drain)
	}
	return context.WithTimeoutCause(e.drain, e.timeout, fmt.Errorf("%w after %v", stages.ErrNoPeer, e.timeout))
}

func (e *end) write(d *outfile.Document, contents []byte) error {
	ctx, cancel := e.awaitingFIFO()
	defer cancel()
	return d.Write(ctx, contents)
}

// onClose has f called when the command ends, last first. Its error fails the command.
func (e *end) onClose(f func() error) { e.closers = append(e.closers, f) }

// close gives the first error from closing, unless the run itself has failed.
func (e *end) close(err *error) {
	for i := len(e.closers) - 1; i >= 0; i-- {
		if closing := e.closers[i](); closing != nil && finished(*err) {
			*err = closing
		}
	}
}

// start connects to NATS, and returns an empty pipeline.
func (e *end) start(role string, absent absence) (*nats.Conn, *pipeline.Pipeline, error) {
	options, err := e.observe(role)
	if err != nil {
		return nil, nil, err
	}
	nc, disconnect, err := e.nats.connect(e.drain, "penstock "+role+" "+e.stream, absent, e.timeout, e.console.Logger)
	if err != nil {
		return nil, nil, err
	}
	e.onClose(func() error { disconnect(); return nil })
	return nc, pipeline.New(role, append(options, pipeline.WithLogger(e.console.Logger))...), nil
}

// run runs the pipeline, showing its progress.
func (e *end) run(p *pipeline.Pipeline, look func() progress) error {
	ctx, cancel := context.WithCancel(e.drain)
	defer cancel()
	context.AfterFunc(ctx, p.Drain)
	slow := time.AfterFunc(math.MaxInt64, func() { e.console.Info("still finishing the frames in flight: interrupt again to abandon them") })
	defer slow.Stop()
	defer context.AfterFunc(e.drain, func() { slow.Reset(time.Second) })()
	if e.duration > 0 {
		go func() {
			for ctx.Err() == nil && look().frames == 0 {
				time.Sleep(10 * time.Millisecond)
			}
			time.AfterFunc(e.duration, cancel)
		}()
	}
	if !e.quiet {
		defer e.console.watch(look)()
	}
	if e.graphFile != nil {
		e.onClose(func() error { return e.write(e.graphFile, []byte(p.Mermaid())) })
	}
	done := make(chan error, 1)
	go func() { done <- p.Run(e.abort) }()
	// A stage may be stuck in a write to a full pipe. The report is still owed.
	defer context.AfterFunc(e.abort, func() {
		time.Sleep(abandonAfter)
		done <- context.Cause(e.abort)
	})()
	return <-done
}

// conclude prints the summary and writes the report, after a failed run too. It returns the run's
// error, or else its own.
func (e *end) conclude(runErr error, summary []string, report any) error {
	if !e.quiet {
		for _, line := range summary {
			fmt.Fprintln(e.console, line)
		}
	}
	if e.reportFile == nil {
		return runErr
	}
	text, err := json.MarshalIndent(report, "", "  ")
	if err == nil {
		err = e.write(e.reportFile, append(text, '\n'))
	}
	if err != nil && finished(runErr) {
		return err // missing frames would promise a complete report
	}
	return errors.Join(runErr, err)
}
