package telemetry

import (
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestPortErrorsAreExportedAndAMissingGPUIsNot(t *testing.T) {
	t.Setenv("OTEL_SDK_DISABLED", "true")
	root := t.TempDir()
	for name, text := range map[string]string{
		"mlx5_0/ports/1/hw_counters/local_ack_timeout_err": "7\n", "mlx5_0/ports/1/hw_counters/np_cnp_sent": "3\n",
		"mlx5_0/ports/1/hw_counters/lifespan": "10\n", "mlx5_0/ports/1/counters/port_xmit_data": "99\n",
		"mlx5_0/ports/1/counters/symbol_error": "N/A (no PMA)\n", "rxe0/ports/2/hw_counters/retry_exceeded_err": "1\n",
	} {
		path := filepath.Join(root, name)
		testenv.NoError(t, os.MkdirAll(filepath.Dir(path), 0o777))
		testenv.NoError(t, os.WriteFile(path, []byte(text), 0o666))
	}
	var log strings.Builder
	running, err := Start(Config{Listen: "0", GPU: "GPU-none", Log: slog.New(slog.NewTextHandler(&log, nil)), Ends: func() []status.End { return nil }})
	testenv.NoError(t, err)
	defer running.Stop()
	running.hardware.ports = root
	response, err := http.Get(regexp.MustCompile(`http://\S+`).FindString(log.String()))
	testenv.NoError(t, err)
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	if got := regexp.MustCompile(`(?m)^penstock.*`).FindAllString(string(text), -1); !slices.Equal(got, []string{
		`penstock_port_events_total{counter="local_ack_timeout_err",port="mlx5_0:1"} 7`,
		`penstock_port_events_total{counter="np_cnp_sent",port="mlx5_0:1"} 3`,
		`penstock_port_events_total{counter="retry_exceeded_err",port="rxe0:2"} 1`,
	}) {
		t.Errorf("got %q", got)
	}
}
