// Package compat holds what users have been promised, and fails a change that would break it.
package compat

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/internal/cli"
	"github.com/penstock-go/penstock/internal/testenv"
)

var add = flag.Bool("add", false, "add what is new to the files in testdata")

const module = "github.com/penstock-go/penstock/"

// keeps compares today's features with a file of them, one a line. The file only ever grows.
func keeps(t *testing.T, file string, features []string) {
	file = "testdata/" + file
	old, err := os.ReadFile(file)
	if err != nil && !*add {
		t.Fatal(err)
	}
	promised := strings.FieldsFunc(string(old), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range promised {
		if !slices.Contains(features, line) {
			t.Errorf("this is promised, but has changed or gone: %s", line)
		}
	}
	for _, line := range features {
		if !slices.Contains(promised, line) {
			if promised = append(promised, line); !*add {
				t.Errorf("this is new; to promise it for ever, run `go test ./internal/compat -add`: %s", line)
			}
		}
	}
	if slices.Sort(promised); *add {
		if err := os.WriteFile(file, []byte(strings.Join(promised, "\n")+"\n"), 0o666); err != nil {
			t.Fatal(err)
		}
	}
}

func goList(t *testing.T, args ...string) []string {
	list := exec.Command(testenv.Tool(t, "go"), append([]string{"list"}, args...)...)
	list.Dir = testenv.ModuleRoot(t)
	return strings.Split(strings.TrimSpace(string(must(list.Output()))), "\n")
}

func TestGoAPI(t *testing.T) {
	exports := map[string]string{}
	for _, line := range goList(t, "-export", "-f", "{{.ImportPath}} {{.Export}}", "./gpu", "./gpuring", "./rdma", "./pipeline/...", "./stages/...") {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	for _, path := range goList(t, "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...") {
		if path != "" && exports[path] == "" && !strings.Contains(path, "/internal/") {
			t.Errorf("the public package %s is not in this test", path)
		}
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	var features []string
	for path := range exports {
		p := must(packages.Import(path))
		for _, name := range p.Scope().Names() {
			if object := p.Scope().Lookup(name); object.Exported() {
				for _, feature := range describe(object) {
					features = append(features, strings.TrimPrefix(path, module)+": "+feature)
				}
			}
		}
	}
	keeps(t, "api.txt", features)
}

// describe lists what a program may rely on about a name.
func describe(object types.Object) (features []string) {
	show := func(t types.Type) string {
		if signature, ok := t.(*types.Signature); ok { // the parameters' names may change
			t = types.NewSignatureType(nil, nil, nil, unnamed(signature.Params()), unnamed(signature.Results()), signature.Variadic())
		}
		return types.TypeString(t, func(p *types.Package) string { return p.Name() })
	}
	note := func(format string, args ...any) { features = append(features, fmt.Sprintf(format, args...)) }
	name, typ := object.Name(), object.Type()
	if _, isType := object.(*types.TypeName); !isType {
		if c, ok := object.(*types.Const); ok {
			note("const %s %s = %s", name, show(typ), c.Val())
		} else {
			note("%s %s", name, show(typ))
		}
		return features
	}
	switch u := typ.Underlying().(type) {
	case *types.Struct:
		note("type %s struct", name)
		for i := range u.NumFields() {
			if f := u.Field(i); f.Exported() {
				note("field %s.%s %s", name, f.Name(), strings.TrimSpace(show(f.Type())+" "+u.Tag(i)))
			}
		}
	case *types.Interface: // one line, as even a new method would break those who implement it
		var methods []string
		for m := range u.Methods() {
			if !m.Exported() {
				return []string{"type " + name + " sealed interface"}
			}
			methods = append(methods, m.Name()+" "+show(m.Type()))
		}
		return []string{fmt.Sprintf("type %s interface { %s }", name, strings.Join(methods, "; "))}
	case *types.Signature:
		if strings.HasSuffix(name, "Option") { // its parameter is private
			note("type %s func", name)
		} else {
			note("type %s %s", name, show(u))
		}
	default:
		note("type %s %s", name, show(u))
	}
	for m := range types.NewMethodSet(types.NewPointer(typ)).Methods() {
		if m.Obj().Exported() {
			note("method %s.%s %s", name, m.Obj().Name(), show(m.Type()))
		}
	}
	return features
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	var variables []*types.Var
	for v := range tuple.Variables() {
		variables = append(variables, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(variables...)
}

func TestFlags(t *testing.T) {
	var features []string
	penstock := cli.Penstock()
	for _, cmd := range append([]*cobra.Command{cli.Producer(), cli.Consumer(), penstock}, penstock.Commands()...) {
		if cmd.Hidden {
			continue
		}
		features = append(features, cmd.CommandPath())
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			if !f.Hidden {
				features = append(features, fmt.Sprintf("%s --%s %s %q", cmd.CommandPath(), f.Name, f.Value.Type(), f.DefValue))
			}
			if f.Shorthand != "" {
				features = append(features, fmt.Sprintf("%s -%s is --%s", cmd.CommandPath(), f.Shorthand, f.Name))
			}
		})
	}
	keeps(t, "flags.txt", features)
}

// TestJSONKeys covers the reports, the saved facts, and the set-up messages of every link.
func TestJSONKeys(t *testing.T) {
	var features []string
	for _, line := range goList(t, "-f", `{{range .GoFiles}}{{$.ImportPath}} {{$.Dir}}/{{.}}{{"\n"}}{{end}}`, "./internal/...") {
		if path, file, ok := strings.Cut(line, " "); ok && path != module+"internal/watch" { // its page ships with it
			for _, m := range regexp.MustCompile("`json:\"(\\w+)").FindAllSubmatch(must(os.ReadFile(file)), -1) {
				features = append(features, fmt.Sprintf("%s: %s", strings.TrimPrefix(path, module+"internal/"), m[1]))
			}
		}
	}
	keeps(t, "keys.txt", features)
}
