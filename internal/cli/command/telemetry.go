package command

import (
	"errors"

	"github.com/penstock-go/penstock/internal/cli/telemetry"
)

// Metrics adds the --metrics flag.
func (f *Flags) Metrics(address *string) {
	f.StringVar(address, "metrics", "", "serve Prometheus metrics on `[HOST:]PORT`; without a host, on loopback")
}

// StartTelemetry is [telemetry.Start], but a bad setting is a usage error.
func StartTelemetry(c telemetry.Config) (*telemetry.Telemetry, error) {
	t, err := telemetry.Start(c)
	if errors.Is(err, telemetry.ErrSetting) {
		err = Usagef("%w", err)
	}
	return t, err
}
