// The type Frame.
#include "native.h"

static PyObject *release(View *self, PyObject *unused) {
  struct lease *l = self->lease;
  self->lease = NULL;
  if (l) unref_lease(l);
  return Py_NewRef(Py_None);
}

static void dealloc(Frame *self) {
  free(self->details);
  Py_XDECREF(self->items);
  dealloc_view(&self->view);
}

static const penstock_details *details_of(Frame *self) {
  static const penstock_details none = PENSTOCK_DETAILS_INIT;
  return self->details ? self->details : &none;
}

static PyObject *entries_to_dict(const penstock_entry *entries, size_t count) {
  PyObject *dict = PyDict_New();
  for (size_t i = 0; dict && i < count; i++) {
    PyObject *value = PyBytes_FromStringAndSize(entries[i].value, entries[i].size);
    if (!value || PyDict_SetItemString(dict, entries[i].name, value) < 0) Py_CLEAR(dict);
    Py_XDECREF(value);
  }
  return dict;
}

// An item's stream is named by a peer, which may not send UTF-8.
static PyObject *stream_of(const penstock_frame *f) { return PyUnicode_DecodeUTF8(f->stream, strlen(f->stream), "replace"); }

#define GETTER(name, value)                                  \
  static PyObject *get_##name(Frame *self, void *unused) { \
    const penstock_frame *f = &self->frame;                  \
    (void)f;                                                 \
    return value;                                            \
  }
GETTER(stream, stream_of(f))
GETTER(epoch, PyLong_FromUnsignedLongLong(f->epoch))
GETTER(sequence, PyLong_FromUnsignedLongLong(f->sequence))
GETTER(captured_ns, PyLong_FromLongLong(f->captured_ns))
GETTER(clock, PyUnicode_FromString(f->clock))
GETTER(ingested_ns, PyLong_FromLongLong(f->ingested_ns))
GETTER(traceparent, f->traceparent[0] ? PyUnicode_FromString(f->traceparent) : Py_NewRef(Py_None))
GETTER(flags, PyLong_FromUnsignedLong(f->flags))
GETTER(incomplete, PyBool_FromLong(f->flags & PENSTOCK_INCOMPLETE))
GETTER(metadata, PyBytes_FromStringAndSize((const char *)f->metadata, f->metadata_size))
GETTER(named_metadata, entries_to_dict(details_of(self)->entries, details_of(self)->entry_count))

static PyObject *part_rows_of(Frame *self, const penstock_item *it) {
  PyObject *formats = PyObject_GetAttrString(self->view.format, "parts"), *names = formats ? PySequence_List(formats) : NULL;
  PyObject *dict = names ? PyDict_New() : NULL;
  for (size_t i = 0; dict && i < it->part_count; i++) {
    if (it->part_rows[i] < 0) continue;
    PyObject *name = PyList_GetItem(names, i), *rows = name ? PyLong_FromLongLong(it->part_rows[i]) : NULL;
    if (!rows || PyDict_SetItem(dict, name, rows) < 0) Py_CLEAR(dict);
    Py_XDECREF(rows);
  }
  Py_XDECREF(names);
  Py_XDECREF(formats);
  return dict;
}

// The arguments are in the order of Item's fields.
static PyObject *make_item(Frame *self, PyObject *module, const penstock_item *it) {
  const penstock_frame *h = it->header;
  return PyObject_CallMethod(module, "Item", "NKKLsLzIy#NLNN", stream_of(h), (unsigned long long)h->epoch, (unsigned long long)h->sequence,
                             (long long)h->captured_ns, h->clock, (long long)h->ingested_ns, h->traceparent[0] ? h->traceparent : NULL,
                             h->flags, h->metadata, (Py_ssize_t)h->metadata_size, entries_to_dict(it->entries, it->entry_count),
                             (long long)it->index, it->rows < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(it->rows), part_rows_of(self, it));
}

static PyObject *get_items(Frame *self, void *unused) {
  if (self->items) return Py_NewRef(self->items);
  const penstock_details *d = details_of(self);
  PyObject *module = PyImport_ImportModule("penstock._format"), *items = module ? PyTuple_New(d->item_count) : NULL;
  for (size_t i = 0; items && i < d->item_count; i++) {
    PyObject *item = make_item(self, module, d->items[i]);
    if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
  }
  Py_XDECREF(module);
  if (!self->items) self->items = Py_XNewRef(items); // another thread may have run meanwhile
  return items;
}

static Py_ssize_t count_parts(Frame *self) { return details_of(self)->part_count; }

// find_part returns NULL, with no exception, if the part is absent.
static const penstock_part *find_part(Frame *self, PyObject *key) {
  const penstock_details *d = details_of(self);
  Py_ssize_t size;
  const char *name = PyUnicode_AsUTF8AndSize(key, &size);
  if (!name) PyErr_Clear();
  for (size_t i = 0; name && i < d->part_count; i++)
    if (strlen(d->parts[i].name) == (size_t)size && !strcmp(d->parts[i].name, name)) return &d->parts[i];
  return NULL;
}

static PyObject *make_part(Frame *self, const penstock_part *array) {
  PyObject *formats = PyObject_GetAttrString(self->view.format, "parts");
  PyObject *format = formats ? PyMapping_GetItemString(formats, array->name) : NULL;
  Py_XDECREF(formats);
  View *part = format && still_held(&self->view) ? PyObject_New(View, part_type) : NULL;
  if (!part) {
    Py_XDECREF(format);
    return NULL;
  }
  part->lease = self->view.lease, part->format = format, part->sequence = self->view.sequence, part->array = *array;
  part->array.name = NULL;
  atomic_fetch_add(&part->lease->holders, 1);
  return (PyObject *)part;
}

static PyObject *subscript(Frame *self, PyObject *key) {
  const penstock_part *part = find_part(self, key);
  if (part) return make_part(self, part);
  if (!PyUnicode_Check(key)) return PyErr_Format(PyExc_TypeError, "a frame is indexed by a part's name, not %R: use from_dlpack to get an array", key);
  PyErr_SetObject(PyExc_KeyError, key);
  return NULL;
}

static int contains(Frame *self, PyObject *key) { return find_part(self, key) != NULL; }

static PyObject *get(Frame *self, PyObject *args) {
  PyObject *key, *otherwise = Py_None;
  if (!PyArg_ParseTuple(args, "O|O:get", &key, &otherwise)) return NULL;
  const penstock_part *part = find_part(self, key);
  return part ? make_part(self, part) : Py_NewRef(otherwise);
}

static PyObject *name_of(Frame *self, const penstock_part *part) { return PyUnicode_FromString(part->name); }

static PyObject *map_parts(Frame *self, PyObject *(*convert)(Frame *, const penstock_part *)) {
  const penstock_details *d = details_of(self);
  PyObject *list = PyList_New(d->part_count);
  for (size_t i = 0; list && i < d->part_count; i++) {
    PyObject *value = convert(self, &d->parts[i]);
    if (!value || PyList_SetItem(list, i, value) < 0) Py_CLEAR(list);
  }
  return list;
}

static PyObject *keys(Frame *self, PyObject *unused) { return map_parts(self, name_of); }
static PyObject *values(Frame *self, PyObject *unused) { return map_parts(self, make_part); }

static PyObject *iterate(Frame *self) {
  PyObject *names = keys(self, NULL), *iterator = names ? PyObject_GetIter(names) : NULL;
  Py_XDECREF(names);
  return iterator;
}

// Without this, a frame with no parts would be false, as its length is 0.
static int always_true(Frame *self) { return 1; }

static PyObject *repr(Frame *self) {
  unsigned long long sequence = self->view.sequence;
  if (!details_of(self)->parts) return describe_view(&self->view, PyUnicode_FromFormat("Frame %llu", sequence));
  PyObject *names = keys(self, NULL), *title = names ? PyUnicode_FromFormat("Frame %llu with the parts %R", sequence, names) : NULL;
  Py_XDECREF(names);
  return describe_view(&self->view, title);
}

static PyGetSetDef attributes[] = {
    VIEW_ATTRIBUTES,
    ATTRIBUTE(stream, "The name of the stream that brought it."),
    ATTRIBUTE(epoch, "Identifies the run of the source that numbered it, so it changes when that source is restarted."),
    ATTRIBUTE(sequence, "The number that the source gave the frame."),
    ATTRIBUTE(captured_ns, "When it was captured, in nanoseconds by its clock."),
    ATTRIBUTE(clock, "The clock of captured_ns: realtime, tai or device."),
    ATTRIBUTE(ingested_ns, "The time from which latency is measured, by this host's clock: when it was captured, or read from a recording."),
    ATTRIBUTE(traceparent, "Its W3C trace context, or None if it is not traced."),
    ATTRIBUTE(flags, "Its flags. The high 16 bits are the user's."),
    ATTRIBUTE(incomplete, "Whether parts of it are missing."),
    ATTRIBUTE(metadata, "Up to 64 bytes that travel with it."),
    ATTRIBUTE(named_metadata, "A new dictionary of its named metadata entries."),
    ATTRIBUTE(items, "The frames that it was put together from, such as the pictures of a batch."),
    {NULL, NULL, NULL, NULL, NULL},
};

static PyMethodDef methods[] = {
    VIEW_METHODS,
    {"release", (PyCFunction)release, METH_NOARGS, "Release the frame now. The slot stays in use while parts or arrays made from the frame exist."},
    {"keys", (PyCFunction)keys, METH_NOARGS, "Return the names of the parts that are present."},
    {"values", (PyCFunction)values, METH_NOARGS, "Return the parts that are present."},
    {"get", (PyCFunction)get, METH_VARARGS, "Return a part, or the default if it is absent."},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "One frame, in its slot. Pass it, or one of its parts, to any array library's from_dlpack."},
    {Py_tp_dealloc, dealloc},
    {Py_tp_repr, repr},
    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},
    {Py_tp_iter, iterate},
    {Py_mp_length, count_parts},
    {Py_mp_subscript, subscript},
    {Py_sq_contains, contains},
    {Py_nb_bool, always_true},
    {0, NULL},
};

PyType_Spec frame_spec = {"penstock.Frame", sizeof(Frame), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
