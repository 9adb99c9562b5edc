package endpoint

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
)

func TestMissingFramesExit4OnlyIfTheOutputsAreComplete(t *testing.T) {
	for want, closing := range map[int]error{4: nil, 1: errors.New("the disk is full")} {
		err := command.Action(func([]string) (err error) {
			var e Endpoint
			defer e.Close(&err)
			e.OnClose(func() error { return closing })
			return e.Finish(&pipeline.StageError{Stage: "subscribe", Err: fmt.Errorf("%w: 3", stages.ErrFramesMissing)}, nil, nil)
		})(nil, nil)
		if command.ExitCode(err) != want {
			t.Errorf("want exit code %d for %#v", want, err)
		}
	}
}

func TestRedirectedOutputIsNotAPipe(t *testing.T) {
	redirected := testenv.Must(os.Create(filepath.Join(t.TempDir(), "out.y4m")))
	defer redirected.Close()
	if IsPipe("-", redirected) || !IsPipe(os.DevNull, redirected) {
		t.Error("a regular file counts as a pipe, or a device does not")
	}
}
