package e2e

import (
	"log/slog"
	"maps"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/cli/audit"
	"github.com/penstock-go/penstock/internal/cli/doctor"
	"github.com/penstock-go/penstock/internal/cli/telemetry"
	"github.com/penstock-go/penstock/internal/stream/status"
	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/stages/capture"
)

// A program that follows the user docs must keep working. These tests hold the product to the names in the docs.

// manual returns the README and the docs, by file name.
func manual(t *testing.T) map[string]string {
	root, pages := testenv.ModuleRoot(t), map[string]string{}
	paths, _ := filepath.Glob(filepath.Join(root, "docs", "*", "*.md"))
	for _, path := range append(paths, filepath.Join(root, "README.md")) {
		pages[filepath.Base(path)] = string(readAll(t, path))
	}
	return pages
}

// matches returns the first group of each match. With none, a test would pass without checking.
func matches(t *testing.T, pattern, text string) (found []string) {
	t.Helper()
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	if len(found) == 0 {
		t.Fatalf("nothing matches %s in %.80q", pattern, text)
	}
	return found
}

func TestEveryDocumentedFlagExists(t *testing.T) {
	t.Parallel()
	help := func(command string) string {
		words := strings.Fields(command + " --help")
		return proctest.Command(t, words[0], words[1:]...).Start().Exits(0).Stdout()
	}
	flags := map[string][]string{} // by command, and under "" all of them
	commands := []string{"producer", "consumer"}
	for _, name := range matches(t, `(?m)^  ([a-z]+)  +[A-Z]`, help("penstock")) {
		commands = append(commands, "penstock "+name)
	}
	for _, command := range commands {
		flags[command] = matches(t, `(?m)^ +(?:-\w, )?(--[a-z-]+)`, help(command))
		flags[""] = append(flags[""], flags[command]...)
	}
	flags[""] = append(flags[""], "--gpus", "--network") // Docker's

	// A flag belongs to the last command before it, within a piece of code. One that begins a piece may be any command's.
	word := regexp.MustCompile(`(?:^|\s)(producer|consumer|penstock [a-z]+|--[a-z-]+|[|;&#]|go |docker |ffmpeg )`)
	checked := 0
	for page, text := range manual(t) {
		var pieces []string
		for _, m := range regexp.MustCompile("(?s)```sh\n(.*?)```|```.*?```|`(.*?)`").FindAllStringSubmatch(text, -1) {
			pieces = append(pieces, strings.Split(m[1]+m[2], "\n")...)
		}
		for _, piece := range pieces {
			command, ours := "", strings.HasPrefix(piece, "--")
			for _, m := range word.FindAllStringSubmatch(piece, -1) {
				if !strings.HasPrefix(m[1], "--") {
					command, ours = m[1], slices.Contains(commands, m[1])
				} else if checked++; ours && !slices.Contains(flags[command], m[1]) {
					t.Errorf("%s has `%s`, but there is no %s %s", page, piece, command, m[1])
				}
			}
		}
	}
	if checked < 100 {
		t.Errorf("only %d flags were found in the docs", checked)
	}
}

// keysOf returns the JSON keys of a type, at any depth.
func keysOf(typ reflect.Type) (keys []string) {
	switch typ.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		return keysOf(typ.Elem())
	case reflect.Struct:
		for field := range typ.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "-" && (field.IsExported() || field.Anonymous) {
				keys = append(append(keys, name), keysOf(field.Type)...)
			}
		}
	}
	return keys
}

func TestEveryDocumentedReportKeyExists(t *testing.T) {
	t.Parallel()
	url, pages := proctest.NATS(t), manual(t)
	producer := proctest.Producer(t, url, "s", "pattern", "--frames", "2").Start()
	consumer := proctest.Consumer(t, url, "s", "--group", "g").Start().Exits(0)
	written := func(p *proctest.Process) []string {
		return matches(t, `"(\w+)":`, string(readAll(t, p.Exits(0).ReportFile())))
	}
	for _, c := range []struct {
		page, passage string
		keys          []string
		values        string // the other words that the passage has as code
	}{
		{"commands.md", `(?s)\| A consumer's key(.*?)\n\n`, written(consumer), "waiting streaming ended failed evicted"},
		{"commands.md", `(?s)A producer's report(.*?)and for a sensor`, written(producer), ""},
		{"live-sensors.md", `(?s)\| Key \| Counts(.*?)\n\n`, keysOf(reflect.TypeFor[capture.Report]()), "socket file"},
		{"monitoring.md", "(?s)\n`ls --json` gives(.*?)\n\n", keysOf(reflect.TypeFor[status.Stream]()), "unreadable"}, // package natssites checks that one,
		{"doctor.md", "\\| `--json` (.*)", keysOf(reflect.TypeFor[doctor.Report]()), ""},
		{"audit.md", "\\| `--json` (.*)", keysOf(reflect.TypeFor[audit.Report]()), ""},
	} {
		for _, key := range matches(t, "[`\"]([a-z][a-z0-9_]*)[`\"]", matches(t, c.passage, pages[c.page])[0]) {
			if !slices.Contains(c.keys, key) && !slices.Contains(strings.Fields(c.values), key) {
				t.Errorf("%s has the key %s, but the report has only %v", c.page, key, c.keys)
			}
		}
	}
}

// documentedMetrics returns each metric's labels.
func documentedMetrics(t *testing.T) map[string][]string {
	metrics := map[string][]string{}
	for _, table := range matches(t, "(?s)\\| `penstock_…`.*?\n(.*?)\n\n", manual(t)["monitoring.md"]) {
		for _, cell := range matches(t, "(?m)^\\| (`.*?) \\|", table) {
			for _, metric := range matches(t, "`(.*?)`", cell) {
				name, labels, _ := strings.Cut(strings.TrimSuffix(metric, "}"), "{")
				metrics["penstock_"+name] = strings.FieldsFunc(labels, func(r rune) bool { return r == ',' })
			}
		}
	}
	return metrics
}

func checkMetrics(t *testing.T, scraped string, metrics map[string][]string) {
	t.Helper()
	for name, labels := range metrics {
		series := regexp.MustCompile(`(?m)^` + name + `(_count)?[{ ].*`).FindString(scraped)
		if series == "" || slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(series, label+"=") }) {
			t.Errorf("the docs have the metric %s with the labels %v, but it is served as %q", name, labels, series)
		}
	}
}

// The hardware's are left to TestMetricsOfTheGPU, and to package telemetry's test of a port.
func TestEveryDocumentedMetricExists(t *testing.T) {
	t.Setenv("OTEL_TRACES_EXPORTER", "otlp") // for the count of lost spans; there is none to export
	t.Setenv("OTEL_METRICS_EXPORTER", "none")
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://"+freeAddress(t))
	address := freeAddress(t)
	running, err := telemetry.Start(telemetry.Config{Listen: address, Log: slog.New(slog.DiscardHandler), Ends: func() []status.End {
		return []status.End{{Role: status.Producer}, {Role: status.Consumer, Path: &status.Path{}, Clock: &status.Clock{}, Stages: []status.Stage{{}}}}
	}})
	if err != nil {
		t.Fatal(err)
	}
	defer running.Stop()
	metrics := documentedMetrics(t)
	maps.DeleteFunc(metrics, func(name string, _ []string) bool {
		return strings.HasPrefix(name, "penstock_gpu_") || name == "penstock_port_events_total"
	})
	_, scraped := httpGet(t, "http://"+address+"/metrics")
	checkMetrics(t, scraped, metrics)
}
