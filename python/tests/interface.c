// What only a C caller can get wrong. It exits with 0 if the library answers as its header says.
#include <assert.h>
#include <penstock.h>
#include <stdlib.h>
#include <string.h>

#define REFUSED(call, text) assert((call) == PENSTOCK_INVALID && strstr(penstock_error(), text))

int main(int argc, char **argv) {
  assert(argc == 2 && *penstock_version() && !*penstock_error());
  penstock_stream in, out;
  REFUSED(penstock_subscribe(NULL, NULL, &in), "NULL");
  assert(penstock_subscribe(argv[1], NULL, &in) == PENSTOCK_OK);
  assert(penstock_publish(argv[1], NULL, &out) == PENSTOCK_OK);

  int16_t values[2][3] = {{1, 2, 3}, {4, 5, 6}};
  penstock_frame sent = PENSTOCK_FRAME_INIT, got = PENSTOCK_FRAME_INIT, unset = {0};
  sent.ndim = 2, sent.shape[0] = 2, sent.shape[1] = 3;
  REFUSED(penstock_send(out, &sent, 0, 0), "type");
  strcpy(sent.type, "int16");
  REFUSED(penstock_send(out, &sent, 0, 0), "null");
  sent.data = values;
  REFUSED(penstock_send(in, &sent, 0, 0), "only receives");
  REFUSED(penstock_receive(in, &unset, 0), "PENSTOCK_FRAME_INIT");
  assert(penstock_receive(in, &got, 0) == PENSTOCK_TIMEOUT);

  assert(penstock_send(out, &sent, 0, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(penstock_receive(in, &got, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(got.captured_ns > 0 && got.ingested_ns == got.captured_ns);

  // With ingested_ns, a capture time of 0 is one. A caller built before that field has none.
  penstock_frame timed = PENSTOCK_FRAME_INIT;
  sent.ingested_ns = -2;
  REFUSED(penstock_send(out, &sent, 0, 0), "ingested_ns");
  sent.ingested_ns = got.ingested_ns;
  assert(penstock_send(out, &sent, 0, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(penstock_receive(in, &timed, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(timed.captured_ns == 0 && timed.ingested_ns == got.ingested_ns);
  assert(penstock_release(&timed, NULL, 0) == PENSTOCK_OK);
  sent.struct_size = timed.struct_size = offsetof(penstock_frame, ingested_ns), timed.ingested_ns = 5, timed.epoch = 6;
  assert(penstock_send(out, &sent, 0, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(penstock_receive(in, &timed, PENSTOCK_FOREVER) == PENSTOCK_OK);
  assert(timed.captured_ns > 0 && timed.ingested_ns == 5 && timed.epoch == 6);
  assert(penstock_release(&timed, NULL, 0) == PENSTOCK_OK);

  assert(penstock_end(out, NULL, PENSTOCK_FOREVER) == PENSTOCK_OK);
  REFUSED(penstock_send(out, &sent, 0, 0), "ended");
  assert(penstock_receive(in, &sent, PENSTOCK_FOREVER) == PENSTOCK_END);
  assert(penstock_close(in) == PENSTOCK_OK && penstock_close(out) == PENSTOCK_OK);
  REFUSED(penstock_close(in), "closed");

  // The frame outlasts its stream.
  char *json;
  assert(got.size == sizeof values && !memcmp(got.data, values, sizeof values) && got.strides[0] == 6);
  assert(penstock_format(&got, &json) == PENSTOCK_OK && strstr(json, "\"shape\":[2,3]"));
  free(json);
  assert(penstock_release(&got, NULL, 0) == PENSTOCK_OK);
  REFUSED(penstock_release(&got, NULL, 0), "already released");
  return 0;
}
