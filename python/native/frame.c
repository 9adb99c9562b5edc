// The type Frame.
#include "native.h"

void unref_lease(struct lease *l) {
  if (atomic_fetch_sub(&l->holders, 1) > 1) return;
  if (!lib.forked) lib.release(&l->frame, l->streams, l->stream_count);
  free(l);
}

void fence_on(struct lease *l, uintptr_t stream) {
  for (size_t i = 0; i < l->stream_count; i++)
    if (l->streams[i] == stream) return;
  if (l->any_stream || stream == PENSTOCK_ANY_STREAM || l->stream_count == MAX_STREAMS) {
    l->any_stream = true, l->stream_count = 0, stream = PENSTOCK_ANY_STREAM;
  }
  l->streams[l->stream_count++] = stream;
}

bool still_held(Frame *self) {
  if (!usable()) return false;
  if (!self->lease) PyErr_Format(PyExc_BufferError, "frame %llu has been released", (unsigned long long)self->frame.sequence);
  return self->lease;
}

static PyObject *release(Frame *self, PyObject *unused) {
  struct lease *l = self->lease;
  self->lease = NULL;
  if (l) unref_lease(l);
  return Py_NewRef(Py_None);
}

static void dealloc(Frame *self) {
  PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
  if (self->lease) unref_lease(self->lease);
  Py_XDECREF(self->format);
  PyObject_Free(self);
  Py_DECREF(type);
}

static PyObject *device(Frame *self, PyObject *unused) {
  int gpu = self->frame.gpu;
  return Py_BuildValue("ii", gpu < 0 ? DL_CPU : DL_CUDA, gpu < 0 ? 0 : gpu);
}

static PyObject *get_shape(Frame *self, void *unused) {
  PyObject *shape = PyTuple_New(self->frame.ndim);
  for (int i = 0; shape && i < self->frame.ndim; i++) {
    PyObject *length = PyLong_FromLongLong(self->frame.shape[i]);
    if (!length || PyTuple_SetItem(shape, i, length) < 0) Py_CLEAR(shape);
  }
  return shape;
}

// The caller may give the address to any stream, so the release must wait for them all.
static PyObject *get_address(Frame *self, void *unused) {
  if (!still_held(self)) return NULL;
  fence_on(self->lease, PENSTOCK_ANY_STREAM);
  return PyLong_FromVoidPtr(self->frame.data);
}

#define GETTER(name, value)                                  \
  static PyObject *get_##name(Frame *self, void *unused) { \
    const penstock_frame *f = &self->frame;                  \
    (void)f;                                                 \
    return value;                                            \
  }
GETTER(sequence, PyLong_FromUnsignedLongLong(f->sequence))
GETTER(captured_ns, PyLong_FromLongLong(f->captured_ns))
GETTER(ingested_ns, PyLong_FromLongLong(f->ingested_ns))
GETTER(traceparent, f->traceparent[0] ? PyUnicode_FromString(f->traceparent) : Py_NewRef(Py_None))
GETTER(flags, PyLong_FromUnsignedLong(f->flags))
GETTER(incomplete, PyBool_FromLong(f->flags & PENSTOCK_INCOMPLETE))
GETTER(metadata, PyBytes_FromStringAndSize((const char *)f->metadata, f->metadata_size))
GETTER(dtype, PyUnicode_FromString(f->type))
GETTER(nbytes, PyLong_FromUnsignedLongLong(f->size))
GETTER(gpu, f->gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(f->gpu))
GETTER(format, Py_NewRef(self->format))

static PyObject *repr(Frame *self) {
  const penstock_frame *f = &self->frame;
  char memory[32] = "host";
  if (f->gpu >= 0) snprintf(memory, sizeof memory, "gpu:%d", f->gpu);
  PyObject *shape = get_shape(self, NULL), *text = NULL;
  if (shape)
    text = PyUnicode_FromFormat("<penstock.Frame %llu: %s%R in %s%s>", (unsigned long long)f->sequence, f->type, shape, memory,
                                self->lease ? "" : ", released");
  Py_XDECREF(shape);
  return text;
}

#define ATTRIBUTE(name, doc) {#name, (getter)get_##name, NULL, doc, NULL}
static PyGetSetDef attributes[] = {
    ATTRIBUTE(sequence, "The number that the source gave the frame."),
    ATTRIBUTE(captured_ns, "When it was captured, in nanoseconds by the format's clock."),
    ATTRIBUTE(ingested_ns, "The time from which latency is measured, by this host's clock: when it was captured, or read from a recording."),
    ATTRIBUTE(traceparent, "Its W3C trace context, or None if it is not traced."),
    ATTRIBUTE(flags, "Its flags. The high 16 bits are the user's."),
    ATTRIBUTE(incomplete, "Whether parts of it are missing."),
    ATTRIBUTE(metadata, "Up to 64 bytes that travel with it."),
    ATTRIBUTE(shape, "The shape of its array."),
    ATTRIBUTE(dtype, "The name of its array's element type."),
    ATTRIBUTE(nbytes, "Its size in bytes."),
    ATTRIBUTE(address, "The address of its slot, which is valid while the frame is held. After release() it raises BufferError."),
    ATTRIBUTE(gpu, "The index of the GPU that holds it, or None for the host."),
    ATTRIBUTE(format, "What the stream's frames mean."),
    {NULL, NULL, NULL, NULL, NULL},
};

static PyMethodDef methods[] = {
    {"release", (PyCFunction)release, METH_NOARGS, "Release the frame now. The slot stays in use while arrays made from the frame exist."},
    {"__dlpack__", (PyCFunction)(void (*)(void))export_tensor, METH_FASTCALL | METH_KEYWORDS, "Export the slot as a DLPack capsule."},
    {"__dlpack_device__", (PyCFunction)device, METH_NOARGS, "Return DLPack's device type and index."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "One frame, in its slot. Pass it to any array library's from_dlpack."},
    {Py_tp_dealloc, dealloc},
    {Py_tp_repr, repr},
    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec frame_spec = {"penstock.Frame", sizeof(Frame), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
