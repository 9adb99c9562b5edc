// Parts, named metadata, identity and descriptors, from C. It exits with 0 if the library answers as its header says.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <penstock.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OK(call) assert((call) == PENSTOCK_OK)
#define REFUSED(call, text) assert((call) == PENSTOCK_INVALID && strstr(penstock_error(), text))

static int readable(int fd, int timeout_ms) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms); }

int main(int argc, char **argv) {
  assert(argc == 2);
  penstock_stream in, out;
  int in_fd, out_fd, fence_fd;
  OK(penstock_publish(argv[1], (const char *[]){"max_rows=boxes=3", "background=true", NULL}, &out));
  OK(penstock_wait_open(out, PENSTOCK_FOREVER));
  OK(penstock_poll_fd(out, &out_fd));

  float boxes[4][2] = {{1, 2}, {3, 4}};
  int32_t count = 2;
  penstock_part parts[2] = {PENSTOCK_PART_INIT, PENSTOCK_PART_INIT};
  parts[0].name = "boxes", parts[0].data = boxes, parts[0].ndim = 2, parts[0].shape[0] = 4, parts[0].shape[1] = 2;
  parts[1].data = &count;
  strcpy(parts[0].type, "float32"), strcpy(parts[1].type, "int32");
  penstock_entry entry = {"lens", "wide", 4};
  penstock_frame sent = PENSTOCK_FRAME_INIT, got = PENSTOCK_FRAME_INIT;
  penstock_details details = PENSTOCK_DETAILS_INIT, unset = {0}, *d;
  details.parts = parts, details.part_count = 2, details.entries = &entry, details.entry_count = 1, sent.epoch = 77;
  REFUSED(penstock_send_details(out, &sent, &unset, 0, 0), "PENSTOCK_DETAILS_INIT");
  REFUSED(penstock_send_details(out, &sent, &details, 0, 0), "part 1 has no name");
  parts[1].name = "count";
  REFUSED(penstock_send_details(out, &sent, &details, 0, 0), "max_rows is 3");
  parts[0].shape[0] = 2, parts[1].name = "boxes";
  REFUSED(penstock_send_details(out, &sent, &details, 0, 0), "two parts");
  parts[1].name = "count";
  OK(penstock_fence_fd(&sent, &details, 0, &fence_fd));
  assert(fence_fd == -1);

  // With no consumer, a send has to wait.
  assert(penstock_send_details(out, &sent, &details, PENSTOCK_NO_STREAM, 0) == PENSTOCK_TIMEOUT);
  OK(penstock_subscribe(argv[1], NULL, &in));
  OK(penstock_poll_fd(in, &in_fd));
  assert(!readable(in_fd, 0));
  int result;
  do readable(out_fd, -1);
  while ((result = penstock_send_details(out, &sent, &details, PENSTOCK_NO_STREAM, 0)) == PENSTOCK_TIMEOUT);
  OK(result);
  while (readable(in_fd, -1) != 1) {}
  OK(penstock_receive(in, &got, 0));
  assert(!readable(in_fd, 0));

  assert(got.has_details && got.epoch == 77 && !strcmp(got.stream, argv[1]) && !strcmp(got.clock, "realtime"));
  OK(penstock_get_details(&got, &d));
  assert(d->part_count == 2 && d->item_count == 0 && d->entry_count == 1);
  assert(d->parts[0].shape[0] == 2 && d->parts[0].size == 16 && !memcmp(d->parts[0].data, boxes, 16));
  count = 0;
  OK(penstock_copy_to_host(&got, &count, d->parts[1].data, d->parts[1].size));
  assert(count == 2);
  REFUSED(penstock_copy_to_host(&got, boxes, d->parts[1].data, 5), "the frame has");

  // A relay sends what it received.
  OK(penstock_send_details(out, &got, d, 0, PENSTOCK_FOREVER));
  OK(penstock_receive(in, &sent, PENSTOCK_FOREVER));
  assert(sent.epoch == 77 && sent.sequence == got.sequence && sent.format_number == got.format_number && sent.size == got.size);
  OK(penstock_release(&sent, NULL, 0));

  OK(penstock_release(&got, NULL, 0));
  assert(!strcmp(d->parts[1].name, "count") && !strcmp(d->entries[0].name, "lens") && !memcmp(d->entries[0].value, "wide", 4));
  free(d);
  REFUSED(penstock_get_details(&got, &d), "already released");
  OK(penstock_end(out, NULL, PENSTOCK_FOREVER));
  OK(penstock_close(out));
  OK(penstock_close(in));
  assert(readable(in_fd, 0) == 1 && close(in_fd) == 0 && close(out_fd) == 0);
  return 0;
}
