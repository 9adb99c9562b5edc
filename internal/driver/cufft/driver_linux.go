//go:build cgo

package cufft

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uintptr_t word;
enum { PS_C2C = 0x29, PS_FORWARD = -1 };

static int (*push)(word), (*pop)(word *);
static int (*plan_many)(int *, int, int *, int *, int, int, int *, int, int, int, int);
static int (*set_stream)(int, word), (*exec_c2c)(int, word, word, int), (*destroy)(int);

// The loader's message belongs to the thread, so it is copied within the call.
static int ps_load(const char *path, char *why, size_t n) {
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *fft = cuda ? dlopen(path, RTLD_NOW) : 0;
  if (fft && (push = dlsym(cuda, "cuCtxPushCurrent_v2")) && (pop = dlsym(cuda, "cuCtxPopCurrent_v2")) &&
      (plan_many = dlsym(fft, "cufftPlanMany")) && (set_stream = dlsym(fft, "cufftSetStream")) &&
      (exec_c2c = dlsym(fft, "cufftExecC2C")) && (destroy = dlsym(fft, "cufftDestroy")))
    return 1;
  const char *text = dlerror();
  snprintf(why, n, "%s", text ? text : "unknown error");
  if (fft) dlclose(fft);
  return 0;
}

// cuFFT works in the thread's current context, and goroutines change threads, so each call brings its
// own. A failure of the driver comes back negated.
#define WITH_CONTEXT(context, call) \
  int r = push(context);            \
  if (r) return -r;                 \
  r = call;                         \
  pop(&context);                    \
  return r

static int ps_plan(word context, int *plan, int batch, int rows, int columns) {
  int n[] = {rows, columns}, rank = rows > 1 ? 2 : 1;
  WITH_CONTEXT(context, plan_many(plan, rank, n + 2 - rank, 0, 1, 0, 0, 1, 0, PS_C2C, batch));
}
static int ps_set_stream(word context, int plan, word stream) { WITH_CONTEXT(context, set_stream(plan, stream)); }
static int ps_forward(word context, int plan, word data) { WITH_CONTEXT(context, exec_c2c(plan, data, data, PS_FORWARD)); }
static int ps_destroy(word context, int plan) { WITH_CONTEXT(context, destroy(plan)); }
*/
import "C"

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"unsafe"

	"github.com/penstock-go/penstock/gpu"
)

var library struct {
	sync.Mutex
	loaded bool
}

func load(driver int) error {
	library.Lock()
	defer library.Unlock()
	if library.loaded {
		return nil
	}
	var reason string
	list := candidates(driver)
	for _, path := range list {
		var why [512]C.char
		name := C.CString(path)
		library.loaded = C.ps_load(name, &why[0], C.size_t(len(why))) != 0
		C.free(unsafe.Pointer(name))
		if library.loaded {
			return nil
		}
		if reason == "" && (filepath.IsAbs(path) || len(list) == 1) {
			reason = C.GoString(&why[0])
		}
	}
	return missing(driver, reason)
}

type plan struct {
	context C.word
	handle  C.int
	data    gpu.Span
}

func newPlan(stream *gpu.Stream, data gpu.Span, s Shape) (Plan, error) {
	device := stream.Device()
	if err := load(device.Info().Driver); err != nil {
		return nil, err
	}
	context := C.word(device.Handle())
	var handle C.int
	if err := check("cufftPlanMany", int(C.ps_plan(context, &handle, C.int(s.Batch), C.int(s.Rows), C.int(s.Columns)))); err != nil {
		return nil, fmt.Errorf("plan %d transforms of %d×%d on %s: %w", s.Batch, s.Rows, s.Columns, device, err)
	}
	p := &plan{context, handle, data}
	if err := check("cufftSetStream", int(C.ps_set_stream(context, handle, C.word(stream.Handle())))); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *plan) Forward() error {
	return check("cufftExecC2C", int(C.ps_forward(p.context, p.handle, C.word(p.data.Addr()))))
}

func (p *plan) Close() error { return check("cufftDestroy", int(C.ps_destroy(p.context, p.handle))) }
