// Leases, what Frame and Part have in common, and the type Part.
#include "native.h"

atomic_uint *releases(penstock_stream stream) {
  static atomic_uint counts[1024];
  return &counts[stream % 1024];
}

void unref_lease(struct lease *l) {
  if (atomic_fetch_sub(&l->holders, 1) > 1) return;
  penstock_frame frame; // the library reads only these fields, and clearing the rest would slow every frame
  frame.struct_size = sizeof frame, frame.lease = l->number;
  if (!lib.forked) lib.release(&frame, l->streams, l->stream_count);
  atomic_fetch_add(releases(l->stream), 1);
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

bool still_held(View *self) {
  if (!usable()) return false;
  if (!self->lease) PyErr_Format(PyExc_BufferError, "frame %llu has been released", (unsigned long long)self->sequence);
  return self->lease;
}

void dealloc_view(View *self) {
  PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
  if (self->lease) unref_lease(self->lease);
  Py_XDECREF(self->format);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject *get_shape(View *self, void *unused) {
  PyObject *shape = PyTuple_New(self->array.ndim);
  for (int i = 0; shape && i < self->array.ndim; i++) {
    PyObject *length = PyLong_FromLongLong(self->array.shape[i]);
    if (!length || PyTuple_SetItem(shape, i, length) < 0) Py_CLEAR(shape);
  }
  return shape;
}

// The caller may give the address to any stream, so the release must wait for them all.
PyObject *get_address(View *self, void *unused) {
  if (!still_held(self)) return NULL;
  fence_on(self->lease, PENSTOCK_ANY_STREAM);
  return PyLong_FromVoidPtr(self->array.data);
}

PyObject *get_dtype(View *self, void *unused) { return PyUnicode_FromString(self->array.type); }
PyObject *get_nbytes(View *self, void *unused) { return PyLong_FromUnsignedLongLong(self->array.size); }
PyObject *get_gpu(View *self, void *unused) { return self->array.gpu < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(self->array.gpu); }
PyObject *get_format(View *self, void *unused) { return Py_NewRef(self->format); }

// describe_view takes over the title, which may be null after an error.
PyObject *describe_view(View *self, PyObject *title) {
  char memory[32] = "host";
  if (self->array.gpu >= 0) snprintf(memory, sizeof memory, "gpu:%d", self->array.gpu);
  PyObject *shape = title ? get_shape(self, NULL) : NULL, *text = NULL;
  if (shape) text = PyUnicode_FromFormat("<penstock.%U: %s%R in %s%s>", title, self->array.type, shape, memory, self->lease ? "" : ", released");
  Py_XDECREF(shape);
  Py_XDECREF(title);
  return text;
}

static PyObject *repr(View *self) { return describe_view(self, PyUnicode_FromFormat("Part of frame %llu", (unsigned long long)self->sequence)); }

static PyGetSetDef attributes[] = {VIEW_ATTRIBUTES, {NULL, NULL, NULL, NULL, NULL}};
static PyMethodDef methods[] = {VIEW_METHODS, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "One named array of a frame. Pass it to any array library's from_dlpack. It keeps the frame's slot."},
    {Py_tp_dealloc, dealloc_view},
    {Py_tp_repr, repr},
    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec part_spec = {"penstock.Part", sizeof(View), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
