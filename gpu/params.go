package gpu

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/penstock-go/penstock/internal/base/size"
)

// A param is one parameter of a kernel, as its PTX declares it.
type param struct {
	offset, size, align int
	class               byte // 'f' for a float, 'u' or 's' for an integer or pointer, 'b' for either
	aggregate           bool // a struct, which several arguments may fill
}

var (
	ptxComment = regexp.MustCompile(`//.*|(?s:/\*.*?\*/)`)
	ptxParam   = regexp.MustCompile(`^\s*\.param\s+(?:\.align\s+(\d+)\s+)?\.([bfsu])(8|16|32|64)\b[^\[]*(?:\[(\d+)\])?\s*$`)
)

// paramsOf reads an entry point's parameters. It reports false for a declaration that it does not understand.
func paramsOf(ptx, name string) (params []param, ok bool) {
	entry := regexp.MustCompile(`(?m)^[^/\n]*\.entry\s+` + regexp.QuoteMeta(name) + `\s*\(([^{]*)`).FindStringSubmatch(ptx)
	if entry == nil {
		return nil, false
	}
	list, _, ok := strings.Cut(ptxComment.ReplaceAllString(entry[1], ""), ")")
	if !ok || strings.TrimSpace(list) == "" {
		return nil, ok
	}
	number := func(digits string) int {
		n, _ := strconv.Atoi(digits) // 0 where it is left out
		return n
	}
	end := 0
	for declaration := range strings.SplitSeq(list, ",") {
		m := ptxParam.FindStringSubmatch(declaration)
		if m == nil {
			return nil, false
		}
		element := number(m[3]) / 8
		p := param{size: element * max(number(m[4]), 1), align: max(number(m[1]), element), class: m[2][0], aggregate: m[4] != ""}
		p.offset = size.RoundUp(end, p.align)
		params, end = append(params, p), p.offset+p.size
	}
	return params, true
}

// checkArgs compares arguments with parameters. The driver takes them as raw bytes, so a mismatch would
// give the kernel a wrong value or pointer.
func checkArgs(params []param, args []Arg) error {
	next, end := 0, 0 // the first argument that is not yet placed, and where those before it end
	for i, p := range params {
		if p.aggregate {
			for ; next < len(args) && size.RoundUp(end, max(args[next].size, 1)) < p.offset+p.size; next++ {
				end = size.RoundUp(end, max(args[next].size, 1)) + args[next].size
			}
			if size.RoundUp(end, p.align) < p.offset+p.size {
				return fmt.Errorf("parameter %d is a struct of %d bytes, which the %d arguments do not fill", i+1, p.size, len(args))
			}
			continue
		}
		if next == len(args) {
			return fmt.Errorf("it has %d parameters, but was given %d arguments: parameter %d needs %s", len(params), len(args), i+1, p.argFuncs())
		}
		a := args[next]
		if a.size != max(p.size, 4) || p.class != 'b' && a.float != (p.class == 'f') {
			return fmt.Errorf("parameter %d is of the PTX type .%c%d, so give %s", i+1, p.class, 8*p.size, p.argFuncs())
		}
		if size.RoundUp(end, a.size) != p.offset {
			return fmt.Errorf("parameter %d is at byte %d, where no argument can start: declare it, and the one before, with 4 or 8 bytes", i+1, p.offset)
		}
		next, end = next+1, p.offset+a.size
	}
	if next < len(args) {
		return fmt.Errorf("it has %d parameters, but was given %d arguments", len(params), len(args))
	}
	return nil
}

// argFuncs names the functions that make a matching Arg.
func (p param) argFuncs() string {
	integer, float := "gpu.Int32", "gpu.Float32"
	if p.size == 8 {
		integer, float = "gpu.Pointer or gpu.Int64", "gpu.Float64"
	}
	switch p.class {
	case 'f':
		return float
	case 'b':
		return integer + " or " + float
	}
	return integer
}
