// The part of the package that is in C: what runs for each frame, and what runs without the GIL.
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dlpack.h"
#include "penstock.h"

#define FUNCTIONS(X) X(subscribe) X(publish) X(receive) X(release) X(send) X(end) X(close) X(format) X(report) X(error)

// The library is loaded by the first stream, not by the import. Go's threads do not survive a fork,
// so a parent that only imports the package leaves its children free to use it.
extern struct library {
#define X(name) __typeof__(penstock_##name) *name;
  FUNCTIONS(X)
#undef X
  bool forked;
} lib;

// usable returns false, with an exception set, in a forked child.
bool usable(void);

// raise_result sets the exception for a result other than PENSTOCK_OK, and returns NULL.
PyObject *raise_result(int result);

// await_call repeats a call that times out, without the GIL, and runs signal handlers between tries.
// A negative timeout means no timeout. It returns the call's result, or INTERRUPTED with an exception set.
enum { INTERRUPTED = 1000 };
int await_call(int (*call)(void *argument, int64_t timeout_ns), void *argument, int64_t timeout_ns);

int64_t now_ns(void);

// An element type, with Penstock's name and DLPack's code. The list ends with a null name.
extern const struct element {
  const char *name;
  uint8_t code, bits;
} elements[];

// A lease is a received frame, shared by its Frame and its tensors. The last call of unref_lease releases
// the slot. That may happen on a thread that Python does not know, or after Python has finished.
enum { MAX_STREAMS = 4 };
struct lease {
  atomic_int holders;
  penstock_frame frame;
  bool any_stream; // wait for the whole GPU, whichever stream is named
  size_t stream_count;
  uintptr_t streams[MAX_STREAMS];
};
void unref_lease(struct lease *);

// fence_on makes the slot's release wait for a CUDA stream. Call it whenever the slot's memory is exposed.
// The stream itself need not wait: a frame is delivered only when its bytes are in place.
void fence_on(struct lease *, uintptr_t stream);

typedef struct {
  PyObject_HEAD
  struct lease *lease; // null once released
  PyObject *format;
  penstock_frame frame;
} Frame;

// still_held returns false, with an exception set, if the frame has been released.
bool still_held(Frame *);

extern PyType_Spec frame_spec, receiver_spec;
extern PyTypeObject *frame_type;
PyObject *export_tensor(Frame *, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *send_capsule(PyObject *module, PyObject *args);
