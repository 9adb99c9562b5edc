package compat

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/status"
	"github.com/penstock-go/penstock/internal/testenv"
)

// TestNames covers what no Go type declares. Each pattern's group is a name.
func TestNames(t *testing.T) {
	var features []string
	for _, name := range status.PhaseNames {
		features = append(features, "phase: "+name)
	}
	const traced = "pipeline/*.go stages/*.go internal/observe/*.go internal/telemetry/*.go"
	for _, c := range []struct{ kind, files, pattern string }{
		{"metric or attribute", traced, `"(penstock\.[a-z0-9_.]+)"`},
		{"span", traced, `Step\{Name: "([^"]+)"`},
		{"span", traced, `tracer\.Start\([^"\n]*"([^"]+)"`},
		{"route", "internal/telemetry/*.go", `Handle\("([^"]+)"`},
		{"report", "internal/cli/*.go", `report\["(\w+)"\]`},
		{"jsonl", "stages/radar/jsonl.go", `"(\w+)":`},
		{"c", "libpenstock/penstock.h", `(?m)^(\w.*\bpenstock_\w+\(.*\));`},
		{"c", "libpenstock/penstock.h", `(PENSTOCK_\w+ = -?\d+)`},
	} {
		before, pattern := len(features), regexp.MustCompile(c.pattern)
		for glob := range strings.FieldsSeq(c.files) {
			for _, file := range must(filepath.Glob(filepath.Join(testenv.ModuleRoot(t), glob))) {
				if strings.HasSuffix(file, "_test.go") {
					continue
				}
				for _, m := range pattern.FindAllStringSubmatch(goComment.ReplaceAllString(string(must(os.ReadFile(file))), ""), -1) {
					features = append(features, c.kind+": "+m[1])
				}
			}
		}
		if len(features) == before {
			t.Errorf("nothing in %s matches %s", c.files, c.pattern)
		}
	}
	keeps(t, "names.txt", features)
}

var goComment = regexp.MustCompile(`(?m)^\s*//.*$`)
