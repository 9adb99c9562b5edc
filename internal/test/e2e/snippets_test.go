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

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// A snippet may use these packages, and the variables in testdata/snippets_test.go.
var snippetPackages = strings.Fields(`bytes context errors fmt log log/slog math os testing time github.com/nats-io/nats.go
	./gpu ./gpuring ./rdma ./pipeline ./pipeline/pipelinetest ./stages ./stages/video ./stages/radar ./stages/capture`)

// withoutHardware is all that is changed in a snippet, so that it runs anywhere.
var withoutHardware = strings.NewReplacer(`, stages.OnGPU(0)`, ``, `capture.XDP("eth1", ":4098")`, `sensorPackets`)

// TestSnippetsRun builds the Go in the README and the docs as one package, and runs it by the tests in testdata.
func TestSnippetsRun(t *testing.T) {
	t.Parallel()
	goTool, root := testenv.Tool(t, "go"), testenv.ModuleRoot(t)
	sources := map[string]string{"harness": string(readAll(t, "testdata/snippets_test.go"))}
	for page, text := range manual(t) {
		for i, m := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			name := fmt.Sprint(strings.ReplaceAll(strings.TrimSuffix(page, ".md"), "-", ""), i)
			sources[name] = withImports(asDeclarations(name, withoutHardware.Replace(m[1])))
		}
	}
	overlay, all := map[string]string{}, fmt.Sprint(sources)
	for name, source := range sources {
		overlay[filepath.Join(root, "snippets", name+"_test.go")] = writeTemp(t, name+".go", source)
		declared := regexp.MustCompile(`(?m)^(?:func|var) (\w+)`).FindStringSubmatch(source)[1]
		if uses := regexp.MustCompile(`\b`+declared+`[(),]`).FindAllString(strings.ReplaceAll(all, "func "+declared+"(", ""), -1); len(uses) == 0 &&
			!strings.HasPrefix(declared, "Test") {
			t.Errorf("nothing runs the snippet %s: call %s in testdata/snippets_test.go", name, declared)
		}
	}
	text, err := json.Marshal(map[string]any{"Replace": overlay})
	if err != nil {
		t.Fatal(err)
	}
	binary := filepath.Join(t.TempDir(), "snippets.test")
	build := exec.Command(goTool, "test", "-c", "-vet=off", "-ldflags=-s -w", "-o", binary, "-overlay", writeTemp(t, "overlay.json", string(text)), "./snippets")
	build.Dir = root
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	if run := proctest.Command(t, binary).Env("NATS_URL=" + proctest.NATS(t)).Start(); run.Wait() != 0 {
		t.Error(run.Stdout())
	}
}

// asDeclarations puts bare statements in a function, which leaves their variables for its test.
func asDeclarations(name, snippet string) string {
	if regexp.MustCompile(`^(//.*\n)*(func|var) `).MatchString(snippet) {
		return snippet
	}
	var variables []string
	result := "nil"
	for _, m := range regexp.MustCompile(`(?m)^([\w, ]+) :=`).FindAllStringSubmatch(snippet, -1) {
		if variables = append(variables, m[1]); strings.HasSuffix(m[1], "err") {
			result = "err"
		}
	}
	return fmt.Sprintf("func %s() error {\n%sleft = []any{%s}\nreturn %s\n}\n", name, snippet, strings.Join(variables, ", "), result)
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
