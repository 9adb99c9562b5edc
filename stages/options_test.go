package stages_test

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

// Options are checked when the pipeline runs, before NATS is used.
func ExampleOption() {
	p := pipeline.New("consumer")
	p.From(stages.Subscribe(nil, "site.cam0", stages.TrafficClass(300))).To(stages.Verify())
	fmt.Println(p.Run(context.Background()))
	// Output: subscribe: stages.TrafficClass(300): give a whole number from 0 to 255
}

func TestConnectNamesVariablesAndHidesSecrets(t *testing.T) {
	url := strings.Replace(proctest.NATS(t), "://", "://me:sesame@", 1)
	for variable, want := range map[string]string{
		"NATS_CERT": "NATS_CERT and NATS_KEY go together",
		"NATS_CA":   "check NATS_CA, NATS_CERT and NATS_KEY",
		"NATS_NKEY": "NATS_NKEY ",
	} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, filepath.Join(t.TempDir(), "missing"))
			_, err := stages.Connect(url)
			if text := fmt.Sprint(err); !strings.Contains(text, want) || strings.Contains(text, "sesame") {
				t.Errorf("got %v, want %q", err, want)
			}
		})
	}
}
