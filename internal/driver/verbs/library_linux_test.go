//go:build cgo

package verbs

import (
	"errors"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// This needs libibverbs, but no NIC.
func TestTheInstalledLibraryBindsAndAnswers(t *testing.T) {
	driver, err := system()
	if err != nil && strings.Contains(err.Error(), "libibverbs is missing:") {
		testenv.Missing(t, testenv.Tools, err)
	}
	testenv.NoError(t, err)
	if _, err := driver.Devices(); err != nil && !errors.Is(err, ErrUnavailable) {
		t.Error(err)
	}
}
