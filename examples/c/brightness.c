// Prints the mean of each frame's bytes. docs/guides/c.md says how to build it.
//
//   build/brightness cam policy=latest
#include <inttypes.h>
#include <penstock.h>
#include <stdio.h>

int main(int argc, char **argv) {
  if (argc < 2) {
    fprintf(stderr, "usage: %s STREAM [OPTION=VALUE...]\n", argv[0]);
    return 2;
  }
  penstock_stream stream;
  if (penstock_subscribe(argv[1], (const char *const *)argv + 2, &stream) != PENSTOCK_OK) {
    fprintf(stderr, "%s\n", penstock_error());
    return 1;
  }
  penstock_frame frame = PENSTOCK_FRAME_INIT;
  int result;
  while ((result = penstock_receive(stream, &frame, PENSTOCK_FOREVER)) == PENSTOCK_OK) {
    if (frame.gpu == PENSTOCK_HOST) {
      const uint8_t *bytes = frame.data;
      uint64_t sum = 0;
      for (uint64_t i = 0; i < frame.size; i++) sum += bytes[i];
      printf("%" PRIu64 " %.2f\n", frame.sequence, frame.size ? (double)sum / frame.size : 0);
    } else { // launch your kernel here; the slot is reused only after it has finished
      printf("%" PRIu64 " is at %p on GPU %d\n", frame.sequence, frame.data, frame.gpu);
    }
    penstock_release(&frame, NULL, 0);
  }
  if (result != PENSTOCK_END) fprintf(stderr, "%s\n", penstock_error());
  penstock_close(stream);
  return result != PENSTOCK_END;
}
