package radar

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// filesIn returns the contents of everything under a folder, by name.
func filesIn(dir string) map[string]string {
	files := map[string]string{}
	testenv.Must(0, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error {
		data, _ := os.ReadFile(name) // a folder has none
		files[name] = string(data)
		return err
	}))
	return files
}

func TestNoSigMFFileChangesBeforeTheFirstFrame(t *testing.T) {
	format := testenv.Must(IQ{Type: pipeline.Uint8, Samples: 2}.Format())
	for _, c := range []struct {
		name, output string
		old          []string
		refused      bool
	}{
		{"a new pair", "r.sigmf-meta", nil, false},
		{"a new archive", "r.sigmf", nil, false},
		{"an old pair", "r.sigmf-data", []string{"r.sigmf-meta", "r.sigmf-data"}, false},
		{"an old archive", "r.sigmf", []string{"r.sigmf"}, false},
		{"a killed run's", "r.sigmf", []string{"r.sigmf.part/r.sigmf-meta", "r.sigmf.part/r.sigmf-data"}, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := t.TempDir()
			for _, name := range c.old {
				testenv.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777))
				writeFile(t, filepath.Join(dir, name), []byte("old"))
			}
			before, out := filesIn(dir), filepath.Join(dir, c.output)
			unchanged := func(when string) {
				if now := filesIn(dir); !maps.Equal(now, before) {
					t.Errorf("%s the folder holds %.30q", when, now)
				}
			}
			err := pipelinetest.Into(t.Context(), pipeline.SourceFunc(func(_ context.Context, env *pipeline.Env) error {
				_, err := env.NewOutput(pipeline.OutputConfig{Format: format})
				unchanged("once the output is open")
				return err
			}), WriteSigMF(out))
			if unchanged("after a run with no frame"); c.refused {
				wantError(t, err, "move it away")
				return
			}
			into(t, pipelinetest.Feed(format, []byte("ab"), []byte("c")), WriteSigMF(out))
			if got := joined(run(t, ReadSigMF(out))); err != nil || string(got) != "abc" {
				t.Errorf("got %q, after %v", got, err)
			}
		})
	}
}

func TestOldSamplesStayIfTheMetadataCannotBeWritten(t *testing.T) {
	out := outPath(t)
	testenv.NoError(t, os.Mkdir(out, 0o777))
	writeFile(t, sigmfBase(out)+dataSuffix, []byte("old"))
	before := filesIn(filepath.Dir(out))
	err := pipelinetest.Into(t.Context(), pipelinetest.Feed(testenv.Must(IQ{Type: pipeline.Uint8, Samples: 2}.Format()), []byte("ab")), WriteSigMF(out))
	if now := filesIn(filepath.Dir(out)); err == nil || !maps.Equal(now, before) {
		t.Errorf("the folder holds %q: %v", now, err)
	}
}
