// Sending what DLPack capsules hold.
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

static bool describe(penstock_part *f, PyObject *capsule) {
  const dl_tensor *t = borrow(capsule);
  if (!t) return false;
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
  if (t->device_type == DL_CUDA_MANAGED) f->gpu = PENSTOCK_MANAGED; // its device_id is always 0
  f->ndim = t->ndim, f->packed = !t->strides;
  for (int i = 0; i < t->ndim && i < PENSTOCK_MAX_DIMENSIONS; i++) { // the library refuses more
    f->shape[i] = t->shape[i];
    if (t->strides) f->strides[i] = t->strides[i] * (t->bits / 8);
  }
  return true;
}

enum { LEGACY_STREAM = 1 }; // which was also passed to __dlpack__

// It points into the arguments, which are tuples of immutable objects and so outlast it.
struct sending {
  unsigned long long stream;
  uintptr_t cuda_stream;
  penstock_frame frame;
  penstock_details details;
};

static void free_sending(struct sending *s) {
  PyMem_Free((void *)s->details.parts);
  PyMem_Free((void *)s->details.entries);
}

// arrays is one capsule, or a tuple of parts, each a name and a capsule.
static bool read_arrays(struct sending *s, PyObject *arrays) {
  if (!PyTuple_Check(arrays)) {
    penstock_part a = PENSTOCK_PART_INIT;
    if (!describe(&a, arrays)) return false;
    penstock_frame *f = &s->frame;
    f->data = a.data, f->gpu = a.gpu, f->ndim = a.ndim, f->packed = a.packed;
    memcpy(f->type, a.type, sizeof f->type);
    memcpy(f->shape, a.shape, sizeof f->shape);
    memcpy(f->strides, a.strides, sizeof f->strides);
    return true;
  }
  size_t count = PyTuple_Size(arrays);
  penstock_part *parts = PyMem_Calloc(count, sizeof *parts); // not null, even for none
  if (!parts) return PyErr_NoMemory();
  s->details.parts = parts, s->details.part_count = count;
  for (size_t i = 0; i < count; i++) {
    PyObject *capsule;
    if (!PyArg_ParseTuple(PyTuple_GetItem(arrays, i), "sO", &parts[i].name, &capsule) || !describe(&parts[i], capsule)) return false;
  }
  return true;
}

// given is a tuple of entries, each a name and bytes.
static bool read_entries(struct sending *s, PyObject *given) {
  size_t count = PyTuple_Size(given);
  if (!count) return true;
  penstock_entry *entries = PyMem_Calloc(count, sizeof *entries);
  if (!entries) return PyErr_NoMemory();
  s->details.entries = entries, s->details.entry_count = count;
  for (size_t i = 0; i < count; i++) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(PyTuple_GetItem(given, i), "sy#", &entries[i].name, &entries[i].value, &size)) return false;
    entries[i].size = size;
  }
  return true;
}

static int call_send(void *argument, int64_t timeout_ns) {
  struct sending *s = argument;
  return lib.send_details(s->stream, &s->frame, &s->details, s->cuda_stream, timeout_ns);
}

PyObject *send_frame(PyObject *module, PyObject *args) {
  struct sending s = {0, 0, PENSTOCK_FRAME_INIT, PENSTOCK_DETAILS_INIT};
  penstock_frame *f = &s.frame;
  PyObject *arrays, *entries;
  unsigned long long epoch, sequence;
  long long captured, ingested, timeout_ns;
  const char *clock, *metadata, *traceparent;
  Py_ssize_t size;
  int fenced;
  if (!PyArg_ParseTuple(args, "KO(KKLLsIy#O!s)pL", &s.stream, &arrays, &epoch, &sequence, &captured, &ingested, &clock, &f->flags, &metadata,
                        &size, &PyTuple_Type, &entries, &traceparent, &fenced, &timeout_ns) ||
      !usable())
    return NULL;
  s.cuda_stream = fenced ? PENSTOCK_NO_STREAM : LEGACY_STREAM;
  f->epoch = epoch, f->sequence = sequence, f->captured_ns = captured, f->ingested_ns = ingested, f->metadata_size = size;
  if ((size_t)size <= sizeof f->metadata) memcpy(f->metadata, metadata, size); // the library refuses more
  strncpy(f->clock, clock, sizeof f->clock - 1);
  strncpy(f->traceparent, traceparent, sizeof f->traceparent - 1);
  int result = read_arrays(&s, arrays) && read_entries(&s, entries) ? await_call(call_send, &s, timeout_ns) : INTERRUPTED;
  free_sending(&s);
  return result ? raise_result(result) : Py_NewRef(Py_None);
}

PyObject *fence_fd(PyObject *module, PyObject *arrays) {
  struct sending s = {0, 0, PENSTOCK_FRAME_INIT, PENSTOCK_DETAILS_INIT};
  int fd, result = usable() && read_arrays(&s, arrays) ? lib.fence_fd(&s.frame, &s.details, LEGACY_STREAM, &fd) : INTERRUPTED;
  free_sending(&s);
  return result ? raise_result(result) : PyLong_FromLong(fd);
}
