//go:build cgo

package dynlib

/*
#cgo LDFLAGS: -ldl
#cgo noescape dl_call
#cgo nocallback dl_call
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>

// dlerror's message belongs to the thread, so it is copied before the goroutine can move to another.
static void *dl_open(const char *file, char *why, size_t n) {
  void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (!handle) snprintf(why, n, "%s", dlerror());
  return handle;
}

// musl has no dlvsym. It binds each symbol's default version.
static void *dl_sym(void *handle, const char *name, const char *version) {
#ifdef __GLIBC__
  if (*version) return dlvsym(handle, name, version);
#endif
  return dlsym(handle, name);
}

// Linux's ABIs pass each integer or pointer in one register or stack word, and the caller removes
// the arguments. One signature therefore fits all such functions: they ignore the extra arguments.
typedef uintptr_t word;
static word dl_call(word f, const word *a) {
  typedef word (*function)(word, word, word, word, word, word, word, word, word, word, word, word);
  return ((function)f)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
}
*/
import "C"

import (
	"errors"
	"unsafe"
)

const supported = true

// privileged reports whether the program gained privileges when it started, from file capabilities, setuid or setgid.
func privileged() bool { return C.getauxval(C.AT_SECURE) != 0 }

func dlopen(file string) (unsafe.Pointer, error) {
	cFile := C.CString(file)
	defer C.free(unsafe.Pointer(cFile))
	var why [1024]C.char
	handle := C.dl_open(cFile, &why[0], C.size_t(len(why)))
	if handle == nil {
		return nil, errors.New(C.GoString(&why[0]))
	}
	return handle, nil
}

func dlsym(handle unsafe.Pointer, name, version string) uintptr {
	cName, cVersion := C.CString(name), C.CString(version)
	defer C.free(unsafe.Pointer(cName))
	defer C.free(unsafe.Pointer(cVersion))
	return uintptr(C.dl_sym(handle, cName, cVersion))
}

func dlclose(handle unsafe.Pointer) { C.dlclose(handle) }

func callAddr(addr uintptr, args *[maxArgs]uintptr) uintptr {
	return uintptr(C.dl_call(C.word(addr), (*C.word)(unsafe.Pointer(args))))
}

func goString(p unsafe.Pointer) string { return C.GoString((*C.char)(p)) }
