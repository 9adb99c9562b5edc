package stages

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/driver/nvrtc"
	"github.com/penstock-go/penstock/pipeline"
)

// cTypes lists C's numbers, each with the elements that it may stand for. The first that suits an
// element is the one to recommend. Source has no header for the 16-bit floats unless a toolkit is
// there, and a complex number may be taken in parts.
var cTypes = []struct {
	name  string
	suits []pipeline.Type
}{
	{"bool", []pipeline.Type{pipeline.Bool}},
	{"unsigned char", []pipeline.Type{pipeline.Uint8, pipeline.Bool}},
	{"signed char", []pipeline.Type{pipeline.Int8, pipeline.ComplexInt8}},
	{"char", []pipeline.Type{pipeline.Int8, pipeline.Uint8, pipeline.Bool, pipeline.ComplexInt8}},
	{"unsigned short", []pipeline.Type{pipeline.Uint16, pipeline.Float16, pipeline.BFloat16}},
	{"short", []pipeline.Type{pipeline.Int16, pipeline.ComplexInt16}},
	{"unsigned", []pipeline.Type{pipeline.Uint32}},
	{"int", []pipeline.Type{pipeline.Int32}},
	{"unsigned long long", []pipeline.Type{pipeline.Uint64}},
	{"long long", []pipeline.Type{pipeline.Int64}},
	{"unsigned long", []pipeline.Type{pipeline.Uint64}},
	{"long", []pipeline.Type{pipeline.Int64}},
	{"float", []pipeline.Type{pipeline.Float32, pipeline.Complex64}},
	{"double", []pipeline.Type{pipeline.Float64, pipeline.Complex128}},
}

// typeProbe is source that puts a constant in the PTX for each of a kernel's first two parameters:
// the place in cTypes, from 1, of what it points to, or 0 for anything else.
func typeProbe(kernel string) string {
	var b strings.Builder
	b.WriteString(`
template <class T> struct penstock_type { enum { place = 0 }; };
template <class T> struct penstock_type<const T> : penstock_type<T> {};
template <class F> struct penstock_kernel { enum { out = 0, in = 0 }; };
template <class Out, class In, class... Rest> struct penstock_kernel<void(Out *, In *, Rest...)> {
  enum { out = penstock_type<Out>::place, in = penstock_type<In>::place };
};
`)
	for i, c := range cTypes {
		fmt.Fprintf(&b, "template <> struct penstock_type<%s> { enum { place = %d }; };\n", c.name, i+1)
	}
	for _, param := range []string{"out", "in"} {
		fmt.Fprintf(&b, "extern \"C\" { __device__ int penstock_%s = penstock_kernel<decltype(%s)>::%[1]s; }\n", param, kernel)
	}
	return b.String()
}

var probedType = regexp.MustCompile(`\bpenstock_(out|in) = (\d+);`)

// compileKernel compiles CUDA source, and refuses a kernel whose pointers are to other numbers than the
// frames hold: it would misread them, or run past their slots.
func compileKernel(c KernelConfig, target nvrtc.Target, out, in pipeline.Type) (string, error) {
	ptx, err := nvrtc.Compile(c.CUDA+"\n"+typeProbe(c.Name), c.Name+".cu", target, c.Options...)
	if err != nil { // the messages should be about the user's source alone
		return nvrtc.Compile(c.CUDA, c.Name+".cu", target, c.Options...)
	}
	for _, m := range probedType.FindAllStringSubmatch(ptx, -1) {
		side, element := "output", out
		if m[1] == "in" {
			side, element = "input", in
		}
		place, _ := strconv.Atoi(m[2])
		if place < 1 || place > len(cTypes) || slices.Contains(cTypes[place-1].suits, element) {
			continue
		}
		for _, right := range cTypes {
			if slices.Contains(right.suits, element) {
				return "", fmt.Errorf("the kernel takes its %s as %s *, but that holds %s: declare it as %s *, or as void * to read the bytes another way",
					side, cTypes[place-1].name, element, right.name)
			}
		}
	}
	return ptx, nil
}
