//go:build cgo

package cuda

/*
#cgo LDFLAGS: -ldl
#cgo noescape ps_launch
#cgo nocallback ps_launch
#include <dlfcn.h>
#include <stdlib.h>
#include "abi.h"

typedef uintptr_t word;

// Every function in use takes only integers and pointers, which the 64-bit ABIs pass alike in
// registers, so one signature calls all that have at most six.
typedef int (*ps_function)(word, word, word, word, word, word);
static int (*get_context)(word *), (*set_context)(word);

static void ps_bind(word get, word set) { get_context = (void *)get, set_context = (void *)set; }

// The current context belongs to the thread, and goroutines change threads, so each call sets its
// own. The thread may be Python's, so it gets back what it had. That includes no context: the CUDA
// runtime takes a thread's device from its context.
#define WITH_CONTEXT(context, call)                                \
  word previous = 0;                                               \
  int r;                                                           \
  if (!f) return PS_NOT_SUPPORTED;                                 \
  if (context) get_context(&previous);                             \
  if (previous != context && (r = set_context(context))) return r; \
  r = call;                                                        \
  if (previous != context) set_context(previous);                  \
  return r

static int ps_call(word context, word f, word a, word b, word c, word d, word e, word g) {
  WITH_CONTEXT(context, ((ps_function)f)(a, b, c, d, e, g));
}

static int ps_launch(word context, word f, word kernel, word stream, unsigned *g, void *params, size_t n) {
  void *extra[] = {(void *)PS_LAUNCH_PARAMS, params, (void *)PS_LAUNCH_PARAMS_SIZE, &n, 0};
  typedef int (*launch)(word, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, word, void **, void **);
  WITH_CONTEXT(context, ((launch)f)(kernel, g[0], g[1], g[2], g[3], g[4], g[5], g[6], stream, 0, n ? extra : 0));
}
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"unsafe"
)

// A symbol is a driver function. Its address is 0 where the driver is too old to have it.
type symbol struct {
	name string
	addr C.word
}

var symbols []*symbol

// sym names a function by its exported, versioned name: the bare names of some are obsolete ABIs.
func sym(name string) *symbol {
	s := &symbol{name: name}
	symbols = append(symbols, s)
	return s
}

var (
	cuInit                   = sym("cuInit")
	cuGetErrorString         = sym("cuGetErrorString")
	cuDriverGetVersion       = sym("cuDriverGetVersion")
	cuDeviceGetCount         = sym("cuDeviceGetCount")
	cuDeviceGet              = sym("cuDeviceGet")
	cuDeviceGetName          = sym("cuDeviceGetName")
	cuDeviceGetUuid          = sym("cuDeviceGetUuid")     //nolint:revive // the driver's name
	cuDeviceGetPCIBusId      = sym("cuDeviceGetPCIBusId") //nolint:revive // the driver's name
	cuDeviceTotalMem         = sym("cuDeviceTotalMem_v2")
	cuDevicePrimaryCtxRetain = sym("cuDevicePrimaryCtxRetain")
	cuCtxGetCurrent          = sym("cuCtxGetCurrent")
	cuCtxSetCurrent          = sym("cuCtxSetCurrent")
	cuLaunchKernel           = sym("cuLaunchKernel")
)

type driver struct{ version int }

var load = sync.OnceValues(func() (Driver, error) {
	name := C.CString("libcuda.so.1")
	defer C.free(unsafe.Pointer(name))
	lib := C.dlopen(name, C.RTLD_NOW)
	if lib == nil {
		return nil, errors.New("libcuda.so.1 cannot be loaded: install the NVIDIA driver, or give the container a GPU")
	}
	for _, s := range symbols {
		name := C.CString(s.name)
		s.addr = C.word(uintptr(C.dlsym(lib, name)))
		C.free(unsafe.Pointer(name))
	}
	if cuCtxGetCurrent.addr == 0 || cuCtxSetCurrent.addr == 0 {
		return nil, errors.New("libcuda.so.1 is not a CUDA driver: reinstall the NVIDIA driver")
	}
	C.ps_bind(cuCtxGetCurrent.addr, cuCtxSetCurrent.addr)
	var none context
	if err := none.call(cuInit, 0); err != nil {
		return nil, fmt.Errorf("%w: check that nvidia-smi lists a GPU", err)
	}
	version, err := result[C.int](&none, cuDriverGetVersion)
	return &driver{int(version)}, err
})

func (d *driver) Version() int { return d.version }

func (*driver) Count() (int, error) {
	n, err := result[C.int](&context{}, cuDeviceGetCount)
	return int(n), err
}

func (*driver) Identity(ordinal int) (Identity, error) {
	var none context
	device, err := result[C.int](&none, cuDeviceGet, uintptr(ordinal))
	if err != nil {
		return Identity{}, err
	}
	name, err1 := result[[256]C.char](&none, cuDeviceGetName, 255, uintptr(device))
	pci, err2 := result[[32]C.char](&none, cuDeviceGetPCIBusId, 31, uintptr(device))
	uuid, err3 := result[[16]byte](&none, cuDeviceGetUuid, uintptr(device))
	total, err4 := result[C.size_t](&none, cuDeviceTotalMem, uintptr(device))
	id := Identity{Name: C.GoString(&name[0]), PCI: strings.ToLower(C.GoString(&pci[0])), UUID: uuid, Bytes: int(total)}
	return id, errors.Join(err1, err2, err3, err4)
}

func (*driver) Open(ordinal int) (Context, error) {
	var none context
	device, err := result[C.int](&none, cuDeviceGet, uintptr(ordinal))
	if err != nil {
		return nil, err
	}
	handle, err := result[C.word](&none, cuDevicePrimaryCtxRetain, uintptr(device))
	if err != nil {
		return nil, err
	}
	return &context{handle: handle, device: uintptr(device)}, nil
}

// context implements Context. Its zero value makes calls that need no context.
type context struct {
	handle C.word
	device uintptr
}

// call passes up to six arguments. A pointer must be converted in the argument list itself: the
// directive then keeps its object on the heap, and alive, until the call returns.
//
//go:uintptrescapes
func (c *context) call(f *symbol, args ...uintptr) error {
	var a [6]C.word
	for i, v := range args {
		a[i] = C.word(v)
	}
	return check(f, C.ps_call(c.handle, f.addr, a[0], a[1], a[2], a[3], a[4], a[5]))
}

// enqueue is call for the hot path: it takes no Go pointers, and so allocates nothing.
func (c *context) enqueue(f *symbol, a0, a1, a2, a3 uintptr) error {
	return check(f, C.ps_call(c.handle, f.addr, C.word(a0), C.word(a1), C.word(a2), C.word(a3), 0, 0))
}

// result calls a function whose first argument receives its result. The rest are integers.
func result[T any](c *context, f *symbol, args ...uintptr) (T, error) {
	var a [5]uintptr
	copy(a[:], args)
	out := new(T)
	err := c.call(f, uintptr(unsafe.Pointer(out)), a[0], a[1], a[2], a[3], a[4])
	return *out, err
}

func check(f *symbol, code C.int) error {
	if code == 0 {
		return nil
	}
	err := &Error{Call: f.name, Code: int(code), Text: "unknown error"}
	if f.addr == 0 {
		err.Text = "this driver is too old to have the call"
		return err
	}
	text := (**C.char)(C.calloc(1, C.sizeof_word))
	defer C.free(unsafe.Pointer(text))
	if C.ps_call(0, cuGetErrorString.addr, C.word(code), C.word(uintptr(unsafe.Pointer(text))), 0, 0, 0, 0) == 0 {
		err.Text = C.GoString(*text)
	}
	return err
}

func (c *context) Query(e Event) (bool, error) {
	code := C.ps_call(c.handle, cuEventQuery.addr, C.word(e), 0, 0, 0, 0, 0)
	if code == C.PS_NOT_READY {
		return false, nil
	}
	return code == 0, check(cuEventQuery, code)
}

func (c *context) Launch(s Stream, f Function, l Launch, params []byte) error {
	g := [7]uint32{l.Grid[0], l.Grid[1], l.Grid[2], l.Block[0], l.Block[1], l.Block[2], l.Shared}
	p := unsafe.Pointer(unsafe.SliceData(params))
	return check(cuLaunchKernel, C.ps_launch(c.handle, cuLaunchKernel.addr, C.word(f), C.word(s),
		(*C.unsigned)(&g[0]), p, C.size_t(len(params))))
}
