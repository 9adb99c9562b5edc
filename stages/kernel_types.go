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

// cTypes lists C's numeric types, and the element types that a pointer to each may access. The first match for an element
// is the one that errors recommend. 16-bit floats may be read as unsigned short, because their header needs the CUDA
// toolkit. A complex element may be read as its two parts.
var cTypes = []struct {
	name     string
	elements []pipeline.Type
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

// typeProbe returns C++ source that reveals the types of a kernel's first two parameters. It adds a constant to the PTX for
// each: the 1-based index in cTypes of the type that the parameter points to, or 0 for any other type.
func typeProbe(kernel string) string {
	var b strings.Builder
	b.WriteString(`
template <class T> struct penstock_type { enum { index = 0 }; };
template <class T> struct penstock_type<const T> : penstock_type<T> {};
template <class F> struct penstock_kernel { enum { out = 0, in = 0 }; };
template <class Out, class In, class... Rest> struct penstock_kernel<void(Out *, In *, Rest...)> {
  enum { out = penstock_type<Out>::index, in = penstock_type<In>::index };
};
`)
	for i, c := range cTypes {
		fmt.Fprintf(&b, "template <> struct penstock_type<%s> { enum { index = %d }; };\n", c.name, i+1)
	}
	for _, param := range []string{"out", "in"} {
		fmt.Fprintf(&b, "extern \"C\" { __device__ int penstock_%s = penstock_kernel<decltype(%s)>::%[1]s; }\n", param, kernel)
	}
	return b.String()
}

var probedType = regexp.MustCompile(`\bpenstock_(out|in) = (\d+);`)

// compileKernel compiles CUDA source to PTX. It rejects a kernel whose pointer types do not match the frames' elements,
// because that kernel would misread the frames or overrun their slots.
func compileKernel(c KernelConfig, target nvrtc.Target, out, in pipeline.Type) (string, error) {
	ptx, err := nvrtc.Compile(c.CUDA+"\n"+typeProbe(c.Name), c.Name+".cu", target, c.Options...)
	if err != nil { // compile again without the probe, so that the messages refer only to the user's source
		return nvrtc.Compile(c.CUDA, c.Name+".cu", target, c.Options...)
	}
	for _, m := range probedType.FindAllStringSubmatch(ptx, -1) {
		side, element := "output", out
		if m[1] == "in" {
			side, element = "input", in
		}
		index, _ := strconv.Atoi(m[2])
		if index < 1 || index > len(cTypes) || slices.Contains(cTypes[index-1].elements, element) {
			continue
		}
		for _, match := range cTypes {
			if slices.Contains(match.elements, element) {
				return "", fmt.Errorf("the kernel takes its %s as %s *, but that holds %s: declare it as %s *, or as void * to read the bytes another way",
					side, cTypes[index-1].name, element, match.name)
			}
		}
	}
	return ptx, nil
}
