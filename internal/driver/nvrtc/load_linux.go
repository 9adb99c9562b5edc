//go:build cgo

package nvrtc

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>

// NVRTC's functions take no structs. A result of 0 is success.
static int ps_version(void *f, int *major, int *minor) { return ((int (*)(int *, int *))f)(major, minor); }
static int ps_list(void *f, int *out) { return ((int (*)(int *))f)(out); }
static const char *ps_text(void *f, int result) { return ((const char *(*)(int))f)(result); }
static int ps_create(void *f, void **program, char *source, char *name) {
  return ((int (*)(void **, char *, char *, int, char **, char **))f)(program, source, name, 0, 0, 0);
}
static int ps_compile(void *f, void *program, int n, char **options) { return ((int (*)(void *, int, char **))f)(program, n, options); }
static int ps_get(void *f, void *program, void *out) { return ((int (*)(void *, void *))f)(program, out); }
static int ps_destroy(void *f, void **program) { return ((int (*)(void **))f)(program); }
*/
import "C"

import (
	"errors"
	"strings"
	"unsafe"
)

// A shared holds a library's functions by name. The library stays loaded.
type shared map[string]unsafe.Pointer

// load returns nil where there is no usable library at the path.
func load(path string) (library, error) {
	var text cStrings
	defer text.free()
	handle := C.dlopen(text.add(path), C.RTLD_NOW)
	if handle == nil {
		return nil, nil
	}
	lib := shared{}
	for _, name := range []string{
		"Version", "GetNumSupportedArchs", "GetSupportedArchs", "GetErrorString", "CreateProgram", "CompileProgram",
		"GetProgramLogSize", "GetProgramLog", "GetPTXSize", "GetPTX", "DestroyProgram",
	} {
		if lib[name] = C.dlsym(handle, text.add("nvrtc"+name)); lib[name] == nil {
			C.dlclose(handle)
			return nil, nil
		}
	}
	return lib, nil
}

func (l shared) version() int {
	var major, minor C.int
	C.ps_version(l["Version"], &major, &minor)
	return int(1000*major + 10*minor)
}

func (l shared) architectures() (list []int) {
	var n C.int
	if C.ps_list(l["GetNumSupportedArchs"], &n) != 0 || n < 1 {
		return nil
	}
	found := make([]C.int, n)
	C.ps_list(l["GetSupportedArchs"], &found[0])
	for _, a := range found {
		list = append(list, int(a))
	}
	return list
}

func (l shared) check(result C.int) error {
	if result == 0 {
		return nil
	}
	return errors.New(C.GoString(C.ps_text(l["GetErrorString"], result)))
}

// read fetches a program's log or PTX.
func (l shared) read(program unsafe.Pointer, getter string) (string, error) {
	var n C.size_t
	if err := l.check(C.ps_get(l[getter+"Size"], program, unsafe.Pointer(&n))); err != nil {
		return "", err
	}
	text := make([]byte, n+1)
	err := l.check(C.ps_get(l[getter], program, unsafe.Pointer(&text[0])))
	return strings.TrimRight(string(text), "\x00"), err
}

func (l shared) compile(source, name string, options []string) (ptx, log string, err error) {
	var text, flags cStrings
	defer text.free()
	defer flags.free()
	var program unsafe.Pointer
	if err := l.check(C.ps_create(l["CreateProgram"], &program, text.add(source), text.add(name))); err != nil {
		return "", "", err
	}
	defer C.ps_destroy(l["DestroyProgram"], &program)
	for _, o := range options {
		flags.add(o)
	}
	if err := l.check(C.ps_compile(l["CompileProgram"], program, C.int(len(flags)), unsafe.SliceData(flags))); err != nil {
		log, _ = l.read(program, "GetProgramLog") // without it, the error still stands
		return "", log, err
	}
	ptx, err = l.read(program, "GetPTX")
	return ptx, "", err
}

type cStrings []*C.char

func (c *cStrings) add(s string) *C.char {
	*c = append(*c, C.CString(s))
	return (*c)[len(*c)-1]
}

func (c *cStrings) free() {
	for _, s := range *c {
		C.free(unsafe.Pointer(s))
	}
}
