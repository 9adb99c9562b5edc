package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/penstock-go/penstock/pipeline"
)

// tracingAskedFor reads the standard variables that the SDK leaves to its user.
func tracingAskedFor() (bool, error) {
	exporter := strings.ToLower(strings.TrimSpace(os.Getenv("OTEL_TRACES_EXPORTER")))
	switch {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") || exporter == "none":
		return false, nil
	case exporter == "":
		return os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") != "" || os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") != "", nil
	case exporter == "otlp":
		return true, nil
	}
	return false, usageError("OTEL_TRACES_EXPORTER=%s: only otlp and none are supported", exporter)
}

// startTracing returns the pipeline's options for tracing, and the function that sends the last spans.
func startTracing(service string, log *slog.Logger) (options []pipeline.Option, stop func(), err error) {
	if on, err := tracingAskedFor(); !on {
		return nil, func() {}, err
	}
	ctx := context.Background()
	var exporter sdktrace.SpanExporter
	switch protocol := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), os.Getenv("OTEL_EXPORTER_OTLP_PROTOCOL")); protocol {
	case "grpc":
		exporter, err = otlptracegrpc.New(ctx)
	case "", "http/protobuf":
		exporter, err = otlptracehttp.New(ctx)
	default:
		return nil, nil, usageError("the OTLP protocol %s is not supported: use http/protobuf or grpc", protocol)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("start the OTLP exporter: %w", err)
	}
	var complained atomic.Int64
	complain := func(err error) {
		if minute := time.Now().Unix() / 60; complained.Swap(minute) != minute {
			log.Warn("spans are being lost", "error", err.Error())
		}
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(complain))
	identity, err := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", service)),
		resource.WithHost(), resource.WithProcessPID(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		log.Warn("some resource attributes are left out", "error", err.Error())
	}
	var batching []sdktrace.BatchSpanProcessorOption
	if os.Getenv("OTEL_BSP_MAX_QUEUE_SIZE") == "" {
		batching = append(batching, sdktrace.WithMaxQueueSize(1<<15)) // a burst of frames has several spans each
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter, batching...), sdktrace.WithResource(identity))
	options = append(options, pipeline.WithTracerProvider(provider))
	if os.Getenv("OTEL_TRACES_SAMPLER") != "" {
		options = append(options, pipeline.WithTraceRate(math.Inf(1)))
	}
	return options, func() {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			complain(err)
		}
	}, nil
}
