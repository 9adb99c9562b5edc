// Package telemetry sets up the OpenTelemetry SDK for the commands. It exports spans (traces.go) and metrics (metrics.go,
// hardware.go) by OTLP, as the standard variables request, and serves metrics to Prometheus. Only commands may import it.
package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/resource"
	"golang.org/x/time/rate"

	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
)

// ListenHelp is the help for --metrics, the flag that sets [Config.Listen].
const ListenHelp = "serve Prometheus metrics on `[HOST:]PORT`; without a host, on loopback"

// Config says what a command exports.
type Config struct {
	Service string
	Log     *slog.Logger
	Listen  string // the address of the Prometheus endpoint, or empty
	GPU     string // the UUID of the GPU that the command uses, or empty
	// Ends returns the status, with histograms, of the producers and consumers to export metrics for.
	Ends func() []status.End
	// Remote says that the Ends belong to other processes. Spans and hardware metrics are then not exported.
	Remote bool
}

// Telemetry is a command's running exporters.
type Telemetry struct {
	Config
	// Options enable a pipeline's tracing, if the environment requests it.
	Options []pipeline.Option

	started   time.Time
	spans     *spanCounter
	hardware  hardware
	stops     []func(context.Context) error
	lossLog   rate.Sometimes             // limits the warnings about lost spans
	failing   atomic.Bool                // the last export of spans failed
	stopTimer atomic.Pointer[time.Timer] // ends Stop's wait; each exported batch restarts it
}

// Start starts the exporters that the environment and the configuration request. An invalid setting gives a
// [*config.Error].
func Start(c Config) (*Telemetry, error) {
	t := &Telemetry{Config: c, started: time.Now(), hardware: hardware{uuid: c.GPU, ports: "/sys/class/infiniband"}}
	t.lossLog.Interval = time.Minute
	traces, err1 := protocolFor("TRACES")
	metrics, err2 := protocolFor("METRICS")
	if err := cmp.Or(err1, err2); err != nil {
		return nil, err
	}
	if traces == "" && metrics == "" && c.Listen == "" {
		return t, nil
	}
	errorLog := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		errorLog.Do(func() { c.Log.Warn("OpenTelemetry reported an error", "error", err.Error()) })
	}))
	// Without an instance id, a collector would merge the series of two workers on one host.
	res, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", c.Service), attribute.String("service.instance.id", control.Self().String())),
		resource.WithHost(), resource.WithProcessPID(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		c.Log.Warn("some resource attributes are left out", "error", err.Error())
	}
	if err := t.startExporters(traces, metrics, res); err != nil {
		t.Stop()
		return nil, err
	}
	return t, nil
}

// protocolFor returns a signal's OTLP protocol, or "" if it is not exported. The SDK does not read these variables itself.
func protocolFor(signal string) (string, error) {
	get := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	variable := "OTEL_EXPORTER_OTLP_" + signal + "_ENDPOINT"
	if get(variable) == "" {
		variable = "OTEL_EXPORTER_OTLP_ENDPOINT"
	}
	endpoint := strings.ToLower(get(variable))
	switch exporter := strings.ToLower(get("OTEL_" + signal + "_EXPORTER")); {
	case strings.EqualFold(get("OTEL_SDK_DISABLED"), "true") || exporter == "none" || exporter == "" && endpoint == "":
		return "", nil
	case exporter != "" && exporter != "otlp":
		return "", config.Errorf("OTEL_%s_EXPORTER=%s: only otlp and none are supported", signal, exporter)
	case endpoint != "" && !strings.Contains(endpoint, "://") && !strings.HasPrefix(endpoint, "unix:"):
		return "", config.Errorf("%s must be a URL, such as http://localhost:4318", variable)
	}
	protocol := strings.ToLower(cmp.Or(get("OTEL_EXPORTER_OTLP_"+signal+"_PROTOCOL"), get("OTEL_EXPORTER_OTLP_PROTOCOL"), "http/protobuf"))
	if protocol != "grpc" && protocol != "http/protobuf" {
		return "", config.Errorf("the OTLP protocol %s is not supported: use http/protobuf or grpc", protocol)
	}
	return protocol, nil
}

// startExporters takes each signal's result from protocolFor.
func (t *Telemetry) startExporters(traces, metrics string, res *resource.Resource) (err error) {
	if traces != "" && !t.Remote {
		if err := t.startTraces(traces, res); err != nil {
			return err
		}
	}
	options := []sdkmetric.Option{sdkmetric.WithResource(res)}
	if t.Listen != "" {
		reader, err := t.serve()
		if err != nil {
			return err
		}
		options = append(options, sdkmetric.WithReader(reader))
	}
	if metrics != "" {
		// A failed export is not retried, because the next one carries the same running totals.
		var exporter sdkmetric.Exporter
		if metrics == "grpc" {
			exporter, err = otlpmetricgrpc.New(context.Background(), otlpmetricgrpc.WithRetry(otlpmetricgrpc.RetryConfig{}))
		} else {
			exporter, err = otlpmetrichttp.New(context.Background(), otlpmetrichttp.WithRetry(otlpmetrichttp.RetryConfig{}))
		}
		if err != nil {
			return fmt.Errorf("start the OTLP metric exporter: %w", err)
		}
		periodic := []sdkmetric.PeriodicReaderOption{sdkmetric.WithProducer(t)}
		if os.Getenv("OTEL_METRIC_EXPORT_INTERVAL") == "" {
			periodic = append(periodic, sdkmetric.WithInterval(15*time.Second))
		}
		options = append(options, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(&metricExporter{Exporter: exporter, t: t}, periodic...)))
	}
	t.stops = append(t.stops, sdkmetric.NewMeterProvider(options...).Shutdown)
	return nil
}

// A metricExporter logs only the first of a series of failures. Some collectors, such as Jaeger, accept only spans.
type metricExporter struct {
	sdkmetric.Exporter
	t       *Telemetry
	failing bool
}

func (e *metricExporter) Export(ctx context.Context, m *metricdata.ResourceMetrics) error {
	err := e.Exporter.Export(ctx, m)
	if err != nil && !e.failing {
		e.t.Log.Warn("metrics cannot be exported: if the collector takes only spans, set OTEL_METRICS_EXPORTER=none", "error", err.Error())
	}
	e.failing = err != nil
	return nil
}

// serve starts the Prometheus endpoint. A port without a host listens on loopback.
func (t *Telemetry) serve() (sdkmetric.Reader, error) {
	registry := prometheus.NewRegistry()
	reader, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithProducer(t), otelprom.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	address := t.Listen
	if !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, config.Errorf("--metrics %s: %v: give a free PORT or HOST:PORT", t.Listen, err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{EnableOpenMetrics: true, MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError}))
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(listener) }() // until it is closed
	t.stops = append(t.stops, func(context.Context) error { return server.Close() })
	t.Log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return reader, nil
}

// stopTimeout returns how long Stop waits for the collector to accept one batch.
func (t *Telemetry) stopTimeout() time.Duration {
	if t.failing.Load() {
		return time.Second
	}
	if ms, err := strconv.Atoi(os.Getenv("OTEL_EXPORTER_OTLP_TIMEOUT")); err == nil && ms > 0 {
		return time.Duration(ms) * time.Millisecond
	}
	return 5 * time.Second
}

// Stop flushes the exporters, for as long as the collector keeps accepting batches. It logs how many spans were lost.
func (t *Telemetry) Stop() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	timer := time.AfterFunc(t.stopTimeout(), cancel)
	defer timer.Stop()
	t.stopTimer.Store(timer)
	var wg sync.WaitGroup
	for _, stop := range t.stops {
		wg.Go(func() { _ = stop(ctx) }) // the exporters log their own errors
	}
	wg.Wait()
	if t.spans == nil {
		return
	}
	lost := t.spans.ended.Load() - t.spans.exported.Load()
	for _, e := range t.Ends() {
		lost += e.SpansLost
	}
	if lost > 0 {
		t.Log.Warn("spans were lost: the collector was unreachable or too slow", "lost", lost, "exported", t.spans.exported.Load())
	}
}
