package telemetry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/contrib/exporters/autoexport"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// An exporter says how a signal is exported. Package autoexport makes all but the two for OTLP, because it takes no
// options: its own would retry for a minute, which overflows the queue of spans and holds up the exit.
type exporter int

const (
	none exporter = iota
	otlpHTTP
	otlpGRPC
	other
)

// exporterFor reads a signal's variables. With none set, autoexport would send to localhost.
func exporterFor(signal string) (exporter, error) {
	get := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv(name))) }
	variable := "OTEL_EXPORTER_OTLP_" + signal + "_ENDPOINT"
	if get(variable) == "" {
		variable = "OTEL_EXPORTER_OTLP_ENDPOINT"
	}
	switch name, endpoint := get("OTEL_"+signal+"_EXPORTER"), get(variable); {
	case get("OTEL_SDK_DISABLED") == "true" || name == "none" || name == "" && endpoint == "":
		return none, nil
	case name != "" && name != "otlp":
		return other, nil
	case endpoint != "" && !strings.Contains(endpoint, "://") && !strings.HasPrefix(endpoint, "unix:"):
		return none, fmt.Errorf("%s must be a URL, such as http://localhost:4318", variable)
	}
	switch protocol := cmp.Or(get("OTEL_EXPORTER_OTLP_"+signal+"_PROTOCOL"), get("OTEL_EXPORTER_OTLP_PROTOCOL")); protocol {
	case "", "http/protobuf":
		return otlpHTTP, nil
	case "grpc":
		return otlpGRPC, nil
	default:
		return none, fmt.Errorf("the OTLP protocol %s is not supported: use http/protobuf or grpc", protocol)
	}
}

// retry abandons a batch of spans before the queue behind it fills up.
var retry = otlptracehttp.RetryConfig{Enabled: true, InitialInterval: 200 * time.Millisecond, MaxInterval: time.Second, MaxElapsedTime: 2 * time.Second}

func (e exporter) newSpanExporter(ctx context.Context) (spans sdktrace.SpanExporter, err error) {
	switch e {
	case otlpGRPC:
		return otlptracegrpc.New(ctx, otlptracegrpc.WithRetry(otlptracegrpc.RetryConfig(retry)))
	case otlpHTTP:
		return otlptracehttp.New(ctx, otlptracehttp.WithRetry(retry))
	}
	if spans, err = autoexport.NewSpanExporter(ctx); err != nil {
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER=%s: %w: choose otlp, console or none", os.Getenv("OTEL_TRACES_EXPORTER"), err)
	}
	return spans, nil
}

func (e exporter) newMetricReader(ctx context.Context, t *Telemetry) (sdkmetric.Reader, error) {
	// A failed export is not retried, because the next one carries the same running totals.
	var otlp sdkmetric.Exporter
	var err error
	switch e {
	case otlpGRPC:
		otlp, err = otlpmetricgrpc.New(ctx, otlpmetricgrpc.WithRetry(otlpmetricgrpc.RetryConfig{}))
	case otlpHTTP:
		otlp, err = otlpmetrichttp.New(ctx, otlpmetrichttp.WithRetry(otlpmetrichttp.RetryConfig{}))
	default:
		return autoReader(ctx, producer{t})
	}
	if err != nil {
		return nil, err
	}
	periodic := []sdkmetric.PeriodicReaderOption{sdkmetric.WithProducer(producer{t})}
	if os.Getenv("OTEL_METRIC_EXPORT_INTERVAL") == "" {
		periodic = append(periodic, sdkmetric.WithInterval(15*time.Second))
	}
	return sdkmetric.NewPeriodicReader(&quietExporter{Exporter: otlp, t: t}, periodic...), nil
}

// fallbackProducer guards a global variable of autoexport, which is the only way to give its readers a producer.
var fallbackProducer sync.Mutex

func autoReader(ctx context.Context, p producer) (sdkmetric.Reader, error) {
	if os.Getenv("OTEL_METRICS_PRODUCERS") != "" {
		return nil, errors.New("OTEL_METRICS_PRODUCERS would replace Penstock's metrics: unset it")
	}
	fallbackProducer.Lock()
	defer fallbackProducer.Unlock()
	autoexport.WithFallbackMetricProducer(func(context.Context) (sdkmetric.Producer, error) { return p, nil })
	defer autoexport.WithFallbackMetricProducer(nil)
	reader, err := autoexport.NewMetricReader(ctx)
	if err != nil {
		return nil, fmt.Errorf("OTEL_METRICS_EXPORTER=%s: %w: choose otlp, console, none, or prometheus with a free OTEL_EXPORTER_PROMETHEUS_PORT",
			os.Getenv("OTEL_METRICS_EXPORTER"), err)
	}
	return reader, nil
}

// A quietExporter logs only the first of a series of failures. Some collectors, such as Jaeger, accept only spans.
type quietExporter struct {
	sdkmetric.Exporter
	t       *Telemetry
	failing bool
}

func (e *quietExporter) Export(ctx context.Context, m *metricdata.ResourceMetrics) error {
	err := e.Exporter.Export(ctx, m)
	if err != nil && !e.failing {
		e.t.log.Warn("metrics cannot be exported: if the collector takes only spans, set OTEL_METRICS_EXPORTER=none", "error", err.Error())
	}
	e.failing = err != nil
	return nil
}

// servePrometheus starts the endpoint of [WithPrometheus]. Unlike autoexport's, it serves exemplars, and logs its port.
func (t *Telemetry) servePrometheus() (sdkmetric.Reader, error) {
	registry := prometheus.NewRegistry()
	reader, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithProducer(producer{t}), otelprom.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	address := t.listen
	if !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics on %s: %w: give a free PORT or HOST:PORT", t.listen, err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{EnableOpenMetrics: true, MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError}))
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(listener) }() // until it is closed
	t.stops = append(t.stops, func(context.Context) error { return server.Close() })
	t.log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return reader, nil
}
