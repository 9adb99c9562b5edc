// Package telemetry sets up the OpenTelemetry SDK for the commands: spans and metrics by OTLP, as the
// standard variables ask, and metrics for Prometheus. Only commands may import it.
package telemetry

import (
	"cmp"
	"context"
	"errors"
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

	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
)

// ErrSetting is wrapped by the errors that a wrong variable or address causes.
var ErrSetting = errors.New("bad telemetry setting")

// Config says what a command has to tell.
type Config struct {
	Service string
	Log     *slog.Logger
	// Listen is the address of the Prometheus endpoint, or empty.
	Listen string
	// Ends returns the ends to give metrics of, with their histograms.
	Ends func() []status.End
	// Others says that those are of other processes. This one then has no spans, and its hardware is of no interest.
	Others bool
	// GPU is the UUID of the one that the command uses, or empty.
	GPU string
}

// Telemetry is a command's running exporters.
type Telemetry struct {
	Config
	// Options turn a pipeline's tracing on, if that was asked for.
	Options []pipeline.Option

	started    time.Time
	spans      *spanCounter
	hardware   hardware
	stops      []func(context.Context) error
	complained sync.Map                   // by subject: the minute of the last complaint
	failing    atomic.Bool                // the last export of spans failed
	giveUp     atomic.Pointer[time.Timer] // ends Stop's wait; each exported batch restarts it
}

// Start starts what the variables and the configuration ask for.
func Start(c Config) (*Telemetry, error) {
	t := &Telemetry{Config: c, started: time.Now(), hardware: hardware{uuid: c.GPU, ports: "/sys/class/infiniband"}}
	traces, err1 := protocolFor("TRACES")
	metrics, err2 := protocolFor("METRICS")
	if err := cmp.Or(err1, err2); err != nil {
		return nil, err
	}
	if traces == "" && metrics == "" && c.Listen == "" {
		return t, nil
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { t.complain("OpenTelemetry complains", err) }))
	// Without an instance, a collector would merge the series of two workers on one host.
	identity, err := resource.New(context.Background(),
		resource.WithAttributes(attribute.String("service.name", c.Service), attribute.String("service.instance.id", control.Self().String())),
		resource.WithHost(), resource.WithProcessPID(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		c.Log.Warn("some resource attributes are left out", "error", err.Error())
	}
	if err = nil; traces != "" && !c.Others {
		err = t.startTraces(traces, identity)
	}
	if err == nil {
		err = t.startMetrics(metrics, identity)
	}
	if err != nil {
		t.Stop()
		return nil, err
	}
	return t, nil
}

// protocolFor reads the standard variables that the SDK leaves to its user. It returns "" for a
// signal that is not to be exported.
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
		return "", fmt.Errorf("%w: OTEL_%s_EXPORTER=%s: only otlp and none are supported", ErrSetting, signal, exporter)
	case endpoint != "" && !strings.Contains(endpoint, "://") && !strings.HasPrefix(endpoint, "unix:"):
		return "", fmt.Errorf("%w: %s must be a URL, such as http://localhost:4318", ErrSetting, variable)
	}
	protocol := strings.ToLower(cmp.Or(get("OTEL_EXPORTER_OTLP_"+signal+"_PROTOCOL"), get("OTEL_EXPORTER_OTLP_PROTOCOL"), "http/protobuf"))
	if protocol != "grpc" && protocol != "http/protobuf" {
		return "", fmt.Errorf("%w: the OTLP protocol %s is not supported: use http/protobuf or grpc", ErrSetting, protocol)
	}
	return protocol, nil
}

// complain logs each subject at most once a minute.
func (t *Telemetry) complain(subject string, err error) {
	now := time.Now()
	if last, ok := t.complained.Load(subject); !ok || now.Sub(last.(time.Time)) > time.Minute {
		t.complained.Store(subject, now)
		t.Log.Warn(subject, "error", err.Error())
	}
}

func (t *Telemetry) startMetrics(protocol string, identity *resource.Resource) (err error) {
	options := []sdkmetric.Option{sdkmetric.WithResource(identity)}
	if t.Listen != "" {
		reader, err := t.serve()
		if err != nil {
			return err
		}
		options = append(options, sdkmetric.WithReader(reader))
	}
	if protocol != "" {
		// A failed export is not repeated, as the next holds the same totals.
		var exporter sdkmetric.Exporter
		if protocol == "grpc" {
			exporter, err = otlpmetricgrpc.New(context.Background(), otlpmetricgrpc.WithRetry(otlpmetricgrpc.RetryConfig{}))
		} else {
			exporter, err = otlpmetrichttp.New(context.Background(), otlpmetrichttp.WithRetry(otlpmetrichttp.RetryConfig{}))
		}
		if err != nil {
			return fmt.Errorf("start the OTLP exporter of metrics: %w", err)
		}
		periodic := []sdkmetric.PeriodicReaderOption{sdkmetric.WithProducer(producer{t})}
		if os.Getenv("OTEL_METRIC_EXPORT_INTERVAL") == "" {
			periodic = append(periodic, sdkmetric.WithInterval(15*time.Second))
		}
		options = append(options, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(&metricExporter{Exporter: exporter, t: t}, periodic...)))
	}
	t.stops = append(t.stops, sdkmetric.NewMeterProvider(options...).Shutdown)
	return nil
}

// A metricExporter says once that it fails: a collector that takes only spans, like Jaeger, is no emergency.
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

// serve starts the Prometheus endpoint. A bare port is one on loopback.
func (t *Telemetry) serve() (sdkmetric.Reader, error) {
	registry := prometheus.NewRegistry()
	reader, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithProducer(producer{t}), otelprom.WithoutScopeInfo())
	if err != nil {
		return nil, err
	}
	address := t.Listen
	if !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: --metrics %s: %w: give a free PORT or HOST:PORT", ErrSetting, t.Listen, err)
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

// stopTimeout is how long Stop waits for the collector to take a batch.
func (t *Telemetry) stopTimeout() time.Duration {
	if t.failing.Load() {
		return time.Second
	}
	if ms, err := strconv.Atoi(os.Getenv("OTEL_EXPORTER_OTLP_TIMEOUT")); err == nil && ms > 0 {
		return time.Duration(ms) * time.Millisecond
	}
	return 5 * time.Second
}

// Stop sends what is left, for as long as the collector keeps taking it, and says how many spans were lost.
func (t *Telemetry) Stop() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	giveUp := time.AfterFunc(t.stopTimeout(), cancel)
	defer giveUp.Stop()
	t.giveUp.Store(giveUp)
	var wg sync.WaitGroup
	for _, stop := range t.stops {
		wg.Go(func() { _ = stop(ctx) }) // the exporters have said what went wrong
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
		t.Log.Warn("spans were lost: the collector was away, or too slow", "lost", lost, "exported", t.spans.exported.Load())
	}
}
