package telemetry

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/penstock-go/penstock/pipeline"
)

// Defaults for the OTEL_BSP_* variables. The SDK's own defaults are too small for a span per frame.
const (
	queueSize = 1 << 16
	batchSize = 2048
	batchWait = time.Second
)

// parallelExports is how many exports may run at once when every frame may be traced. One SDK processor runs only one.
const parallelExports = 4

func (t *Telemetry) startTraces(e exporter, res *resource.Resource) error {
	if e == none {
		return nil
	}
	c := &spanCounter{t: t, capacity: queueSize}
	if n, err := strconv.Atoi(os.Getenv("OTEL_BSP_MAX_QUEUE_SIZE")); err == nil && n > 0 {
		c.capacity = uint64(min(n, 1<<24))
	}
	batching := []sdktrace.BatchSpanProcessorOption{sdktrace.WithMaxQueueSize(int(c.capacity))}
	if os.Getenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") == "" {
		batching = append(batching, sdktrace.WithMaxExportBatchSize(min(batchSize, int(c.capacity+1)/2)))
	}
	if os.Getenv("OTEL_BSP_SCHEDULE_DELAY") == "" {
		batching = append(batching, sdktrace.WithBatchTimeout(batchWait))
	}
	exports := 1
	if os.Getenv("OTEL_TRACES_SAMPLER") != "" {
		t.tracing = append(t.tracing, pipeline.WithTraceRate(math.Inf(1)))
		if e != other { // several would interleave their output
			exports = parallelExports
		}
	}
	for range exports {
		exporter, err := e.newSpanExporter(context.Background())
		if err != nil {
			return fmt.Errorf("export traces: %w", err)
		}
		processor := sdktrace.NewBatchSpanProcessor(countingExporter{exporter, c}, batching...)
		c.processors, t.stops = append(c.processors, processor), append(t.stops, processor.Shutdown)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(c), sdktrace.WithResource(res))
	t.spans, t.tracing = c, append(t.tracing, pipeline.WithTracerProvider(provider))
	return nil
}

// A spanCounter drops and counts the spans that would overflow the SDK's queue. The SDK would drop them without counting.
type spanCounter struct {
	processors            []sdktrace.SpanProcessor // Telemetry.Stop shuts these down
	t                     *Telemetry
	capacity              uint64
	ended, exported, lost atomic.Uint64
}

var errQueueFull = errors.New("the queue is full: the collector is too slow for this many spans")

func (*spanCounter) OnStart(context.Context, sdktrace.ReadWriteSpan) {}
func (*spanCounter) ForceFlush(context.Context) error                { return nil }
func (*spanCounter) Shutdown(context.Context) error                  { return nil }

func (c *spanCounter) OnEnd(s sdktrace.ReadOnlySpan) {
	done := c.exported.Load() + c.lost.Load()
	if c.ended.Add(1)-done <= c.capacity {
		c.processors[int(s.SpanContext().TraceID()[0])%len(c.processors)].OnEnd(s)
	} else if c.lost.Add(1)%1024 == 1 {
		c.warn(errQueueFull)
	}
}

func (c *spanCounter) warn(err error) {
	c.t.lossLog.Do(func() { c.t.log.Warn("spans are being lost", "error", err.Error()) })
}

type countingExporter struct {
	sdktrace.SpanExporter
	counter *spanCounter
}

func (e countingExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	c, err := e.counter, e.SpanExporter.ExportSpans(ctx, spans)
	c.t.failing.Store(err != nil)
	if err == nil {
		c.exported.Add(uint64(len(spans)))
		if timer := c.t.stopTimer.Load(); timer != nil {
			timer.Reset(c.t.stopTimeout())
		}
	} else {
		c.lost.Add(uint64(len(spans)))
		c.warn(err)
	}
	return nil
}
