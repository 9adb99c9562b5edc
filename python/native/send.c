// Sending what a DLPack capsule holds.
#include "native.h"

// The tensor is only borrowed: the capsule is not renamed, so its destructor still deletes the tensor.
static const dl_tensor *borrow(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) return &((dl_legacy *)PyCapsule_GetPointer(capsule, "dltensor"))->tensor;
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    PyErr_Format(PyExc_TypeError, "__dlpack__ returned %R, which is not an unused DLPack capsule", capsule);
    return NULL;
  }
  dl_versioned *v = PyCapsule_GetPointer(capsule, "dltensor_versioned");
  if (v->major == 1) return &v->tensor;
  PyErr_Format(PyExc_BufferError, "the array is in DLPack %u, but 1 was asked for", v->major);
  return NULL;
}

static bool describe(penstock_frame *f, const dl_tensor *t) {
  const struct element *type = elements;
  while (type->name && (type->code != t->code || type->bits != t->bits)) type++;
  if (!type->name || t->lanes != 1) {
    PyErr_Format(PyExc_ValueError, "a stream cannot carry DLPack's type %d of %d x %d bits: view the array as bytes", t->code, t->lanes, t->bits);
    return false;
  }
  bool on_gpu = t->device_type == DL_CUDA || t->device_type == DL_CUDA_MANAGED;
  if (!on_gpu && t->device_type != DL_CPU && t->device_type != DL_CUDA_HOST) {
    PyErr_Format(PyExc_ValueError, "the array is on DLPack's device type %d: move it to the host or a CUDA GPU", t->device_type);
    return false;
  }
  strcpy(f->type, type->name);
  f->data = (char *)t->data + t->byte_offset, f->gpu = on_gpu ? t->device_id : PENSTOCK_HOST;
  f->ndim = t->ndim, f->packed = !t->strides;
  for (int i = 0; i < t->ndim && i < PENSTOCK_MAX_DIMENSIONS; i++) { // the library refuses more
    f->shape[i] = t->shape[i];
    if (t->strides) f->strides[i] = t->strides[i] * (t->bits / 8);
  }
  return true;
}

struct sending {
  unsigned long long stream;
  penstock_frame frame;
};

static int call_send(void *argument, int64_t timeout_ns) {
  struct sending *s = argument;
  return lib.send(s->stream, &s->frame, 1, timeout_ns); // 1 is the legacy stream, which was also passed to __dlpack__
}

PyObject *send_capsule(PyObject *module, PyObject *args) {
  struct sending s = {0, PENSTOCK_FRAME_INIT};
  PyObject *capsule;
  unsigned long long sequence;
  long long captured, ingested, timeout_ns;
  const char *metadata, *traceparent;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "KOKLLIy#sL", &s.stream, &capsule, &sequence, &captured, &ingested, &s.frame.flags, &metadata, &size, &traceparent,
                        &timeout_ns) ||
      !usable())
    return NULL;
  const dl_tensor *tensor = borrow(capsule);
  if (!tensor || !describe(&s.frame, tensor)) return NULL;
  s.frame.sequence = sequence, s.frame.captured_ns = captured, s.frame.ingested_ns = ingested, s.frame.metadata_size = size;
  if ((size_t)size <= sizeof s.frame.metadata) memcpy(s.frame.metadata, metadata, size); // the library refuses more
  snprintf(s.frame.traceparent, sizeof s.frame.traceparent, "%s", traceparent);
  int result = await_call(call_send, &s, timeout_ns);
  return result ? raise_result(result) : Py_NewRef(Py_None);
}
