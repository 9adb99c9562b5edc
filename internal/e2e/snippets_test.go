package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/testenv"
)

// A snippet that is not a whole program may use these packages, and these variables.
var (
	snippetPackages = strings.Fields(`bytes context errors fmt log log/slog math os testing time github.com/nats-io/nats.go
		go.opentelemetry.io/otel go.opentelemetry.io/otel/trace go.opentelemetry.io/otel/attribute
		./gpu ./gpuring ./rdma ./pipeline ./pipeline/pipelinetest ./stages ./stages/video ./stages/radar ./stages/capture`)
	snippetVariables = "var (ctx context.Context; nc *nats.Conn; device *gpu.Device; provider trace.TracerProvider)"
)

// TestSnippetsCompile builds the Go in the README and the docs. The snippets of one page share a package.
func TestSnippetsCompile(t *testing.T) {
	t.Parallel()
	root := testenv.ModuleRoot(t)
	pages, _ := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	overlay, packages := map[string]string{}, map[string]bool{}
	add := func(folder, name, source string) {
		overlay[filepath.Join(root, "snippets", folder, name+".go")] = writeTemp(t, name+".go", source)
		packages["./snippets/"+folder] = true
	}
	for _, page := range append(pages, filepath.Join(root, "README.md")) {
		folder := strings.TrimSuffix(filepath.Base(page), ".md")
		for i, m := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(string(readAll(t, page)), -1) {
			if strings.HasPrefix(m[1], "package main") {
				add(fmt.Sprint(folder, i), "main", m[1])
				continue
			}
			add(folder, "variables", withImports(snippetVariables))
			add(folder, fmt.Sprint("snippet", i), withImports(asDeclarations(m[1])))
		}
	}
	text, err := json.Marshal(map[string]any{"Replace": overlay})
	if err != nil || len(overlay) == 0 {
		t.Fatalf("%d snippets: %v", len(overlay), err)
	}
	list := exec.Command(testenv.Tool(t, "go"), "list", "-export", "-overlay", writeTemp(t, "overlay.json", string(text))) // compiles, and does not link
	for name := range packages {
		list.Args = append(list.Args, name)
	}
	list.Dir = root
	if out, err := list.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

// asDeclarations puts bare statements in a function that uses what they declare.
func asDeclarations(snippet string) string {
	if regexp.MustCompile(`^(//.*\n)*(func|var|type|const) `).MatchString(snippet) {
		return snippet
	}
	for _, m := range regexp.MustCompile(`(?m)^([\w, ]+) :=`).FindAllStringSubmatch(snippet, -1) {
		snippet += "_ = []any{" + strings.ReplaceAll(m[1], "_", "nil") + "}\n"
	}
	return "func _() error {\n" + snippet + "return nil\n}\n"
}

func withImports(source string) string {
	header, code := "package snippet\n", regexp.MustCompile(`".*?"|//.*`).ReplaceAllString(source, "")
	for _, p := range snippetPackages {
		if regexp.MustCompile(`\b` + strings.TrimSuffix(path.Base(p), ".go") + `\.[A-Z]`).MatchString(code) {
			header += fmt.Sprintf("import %q\n", strings.Replace(p, "./", "github.com/penstock-go/penstock/", 1))
		}
	}
	return header + source
}
