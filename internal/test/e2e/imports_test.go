package e2e

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
)

// TestImportsRunOneWay holds the rules in docs/internals/architecture.md.
func TestImportsRunOneWay(t *testing.T) {
	t.Parallel()
	const module = "github.com/penstock-go/penstock/"
	const commandsOnly = `nats-server|otel/sdk`
	forbidden := map[string]string{
		`^(gpu|rdma)$`:                        `^(gpu|rdma|gpuring|pipeline|stages)|\.(com|org|io)/(nats|otel)`,
		`^gpuring$`:                           `^(rdma|pipeline|stages)|nats|otel`,
		`^pipeline`:                           `^(rdma|stages|internal/(link|flow|control))|nats|` + commandsOnly,
		`^stages$`:                            `^stages/`,
		`^(stages|internal/(link|control))`:   commandsOnly,
		`^internal/flow$`:                     `^(net|gpu|internal/link)$|nats`,
		`^(cmd|examples|gpu|rdma|pipe|stage)`: `(cuda|verbs|link|proc)test$|testenv$`,
	}
	list := exec.Command(testenv.Tool(t, "go"), "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...")
	list.Dir = testenv.ModuleRoot(t)
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for packages, imports := range forbidden {
		subject, banned, matched := regexp.MustCompile(packages), regexp.MustCompile(imports), false
		for line := range strings.Lines(strings.ReplaceAll(string(out), module, "")) {
			words := strings.Fields(line)
			if !subject.MatchString(words[0]) {
				continue
			}
			matched = true
			for _, dependency := range words[1:] {
				if banned.MatchString(dependency) {
					t.Errorf("%s depends on %s", words[0], dependency)
				}
			}
		}
		if !matched {
			t.Errorf("no package matches %s", packages)
		}
	}
}
