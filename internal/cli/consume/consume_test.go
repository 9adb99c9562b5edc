package consume

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/config/process"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestKeepsAll(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "out.y4m")
	for _, c := range []struct {
		flags, output string
		want          bool
	}{
		{"", file, true},
		{"--process rgb,batch:2", file, true},
		{"", "", false},
		{"", os.DevNull, false},
		{"", filepath.Join(dir, "out.PNG"), false},
		{"--policy drop", file, false},
		{"--group g", file, false},
		{"--process every:10", file, false},
	} {
		var consumer consumer
		consumer.addFlags(command.NewFlags(&cobra.Command{}))
		testenv.NoError(t, consumer.Flags.Parse(strings.Fields(c.flags)))
		consumer.chain = testenv.Must(process.Parse(config.Flags, consumer.process))
		if got := consumer.keepsAll(c.output); got != c.want {
			t.Errorf("%q, with %q: got %v", c.output, c.flags, got)
		}
	}
}
