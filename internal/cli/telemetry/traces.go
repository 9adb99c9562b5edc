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

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/penstock-go/penstock/pipeline"
)

// The defaults of OTEL_BSP_MAX_QUEUE_SIZE and the like. The SDK's suit requests, not frames.
const (
	queueSize = 1 << 16
	batchSize = 2048
	batchWait = time.Second
)

// busyLanes is how many exports may run at once when every frame may be traced. The SDK runs one.
const busyLanes = 4

func (t *Telemetry) startTraces(protocol string, identity *resource.Resource) (err error) {
	c := &spanCounter{t: t, room: queueSize}
	if n, err := strconv.Atoi(os.Getenv("OTEL_BSP_MAX_QUEUE_SIZE")); err == nil && n > 0 {
		c.room = uint64(min(n, 1<<24))
	}
	batching := []sdktrace.BatchSpanProcessorOption{sdktrace.WithMaxQueueSize(int(c.room))}
	if os.Getenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") == "" {
		batching = append(batching, sdktrace.WithMaxExportBatchSize(min(batchSize, int(c.room+1)/2)))
	}
	if os.Getenv("OTEL_BSP_SCHEDULE_DELAY") == "" {
		batching = append(batching, sdktrace.WithBatchTimeout(batchWait))
	}
	lanes := 1
	if os.Getenv("OTEL_TRACES_SAMPLER") != "" {
		lanes, t.Options = busyLanes, append(t.Options, pipeline.WithTraceRate(math.Inf(1)))
	}
	for range lanes {
		var exporter sdktrace.SpanExporter
		if protocol == "grpc" {
			exporter, err = otlptracegrpc.New(context.Background(), otlptracegrpc.WithRetry(otlptracegrpc.RetryConfig(retry)))
		} else {
			exporter, err = otlptracehttp.New(context.Background(), otlptracehttp.WithRetry(retry))
		}
		if err != nil {
			return fmt.Errorf("start the OTLP exporter of spans: %w", err)
		}
		lane := sdktrace.NewBatchSpanProcessor(countingExporter{exporter, c}, batching...)
		c.lanes, t.stops = append(c.lanes, lane), append(t.stops, lane.Shutdown)
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(c), sdktrace.WithResource(identity))
	t.spans, t.Options = c, append(t.Options, pipeline.WithTracerProvider(provider))
	return nil
}

// retry gives a batch up while the queue behind it still has room.
var retry = otlptracehttp.RetryConfig{Enabled: true, InitialInterval: 200 * time.Millisecond, MaxInterval: time.Second, MaxElapsedTime: 2 * time.Second}

// A spanCounter turns spans away before the SDK's queue would, which does not tell how many.
type spanCounter struct {
	lanes                 []sdktrace.SpanProcessor // which Telemetry.Stop shuts down
	t                     *Telemetry
	room                  uint64
	ended, exported, lost atomic.Uint64
}

var errQueueFull = errors.New("the queue is full: the collector is too slow for this many spans")

func (*spanCounter) OnStart(context.Context, sdktrace.ReadWriteSpan) {}
func (*spanCounter) ForceFlush(context.Context) error                { return nil }
func (*spanCounter) Shutdown(context.Context) error                  { return nil }

func (c *spanCounter) OnEnd(s sdktrace.ReadOnlySpan) {
	done := c.exported.Load() + c.lost.Load()
	if c.ended.Add(1)-done <= c.room {
		c.lanes[int(s.SpanContext().TraceID()[0])%len(c.lanes)].OnEnd(s)
	} else if c.lost.Add(1)%1024 == 1 {
		c.t.complain("spans are being lost", errQueueFull)
	}
}

type countingExporter struct {
	sdktrace.SpanExporter
	counter *spanCounter
}

func (e countingExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	c, err := e.counter, e.SpanExporter.ExportSpans(ctx, spans)
	if c.t.failing.Store(err != nil); err == nil {
		c.exported.Add(uint64(len(spans)))
		if giveUp := c.t.giveUp.Load(); giveUp != nil {
			giveUp.Reset(c.t.stopTimeout())
		}
	} else {
		c.lost.Add(uint64(len(spans)))
		c.t.complain("spans are being lost", err)
	}
	return nil
}
