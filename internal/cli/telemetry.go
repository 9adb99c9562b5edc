package cli

import (
	"errors"

	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/internal/cli/telemetry"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/pipeline"
)

func registerMetrics(fs *pflag.FlagSet, address *string) {
	fs.StringVar(address, "metrics", "", "serve Prometheus metrics on `[HOST:]PORT`; a bare port is one on loopback")
}

func startTelemetry(c telemetry.Config) (*telemetry.Telemetry, error) {
	t, err := telemetry.Start(c)
	if errors.Is(err, telemetry.ErrSetting) {
		err = usageError("%w", err)
	}
	return t, err
}

// observe starts the end's tracing and metrics, and returns the options for its pipeline.
func (e *end) observe(role string) ([]pipeline.Option, error) {
	registry := &status.Registry{}
	c := telemetry.Config{
		Service: "penstock-" + role, Log: e.console.Logger, Listen: e.metrics,
		Ends: func() []status.End { return registry.Ends(status.Query{Histograms: true}) },
	}
	if e.gpu != nil {
		c.GPU = e.gpu.Info().UUID
	}
	t, err := startTelemetry(c)
	if err != nil {
		return nil, err
	}
	e.onClose(func() error { t.Stop(); return nil })
	e.abort = registry.Context(e.abort)
	return t.Options, nil
}
