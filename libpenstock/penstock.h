/* Penstock for C: receive a stream in the slots that the link wrote, or publish one.
 *
 * Every function may be called from any thread, but not in a process forked after the library was
 * loaded. The library cannot be unloaded. Later versions only add: functions, options, results, and
 * fields at the end of penstock_frame.
 */
#ifndef PENSTOCK_H
#define PENSTOCK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Results. Every negative one, listed here or not, is an error that penstock_error explains. */
enum {
  PENSTOCK_OK = 0,
  PENSTOCK_END = 1,            /* no more frames will come */
  PENSTOCK_TIMEOUT = 2,        /* the call may be made again */
  PENSTOCK_FAILED = -1,        /* for none of the reasons below */
  PENSTOCK_INVALID = -2,       /* a bad argument, or a handle that is already closed or released */
  PENSTOCK_NO_GPU = -3,        /* no driver, or no device */
  PENSTOCK_NO_PATH = -4,       /* the link or zero-copy path that was asked for is unavailable */
  PENSTOCK_PRODUCER_LOST = -5, /* the producer failed, or vanished without ending the stream */
  PENSTOCK_SLOTS_HELD = -6,    /* no frame can come until one is released; then receive again */
  PENSTOCK_FRAMES_MISSING = -7 /* the stream has ended, but frames that should have been kept are missing */
};

#define PENSTOCK_FOREVER (-1)              /* as a timeout */
#define PENSTOCK_HOST (-1)                 /* as a GPU */
#define PENSTOCK_ANY_STREAM UINTPTR_MAX    /* as a CUDA stream: all those of the GPU's primary context */
#define PENSTOCK_NEXT_SEQUENCE UINT64_MAX  /* as a sequence number to send */
#define PENSTOCK_NOW (-1)                  /* as ingested_ns to send */
#define PENSTOCK_MAX_DIMENSIONS 9

/* A frame's flags. */
#define PENSTOCK_INCOMPLETE 1u    /* parts of the frame are missing */
#define PENSTOCK_DISCONTINUITY 2u /* its samples do not follow on from those of the frame before */
#define PENSTOCK_INVALID_DATA 4u  /* the sensor says that its samples are not valid */
#define PENSTOCK_OVER_RANGE 8u    /* the sensor says that some of its samples were clipped */
#define PENSTOCK_PADDED 16u       /* it is a batch in which a short frame was filled up with zeros */

/* One end of a stream. A handle is never 0, and is never reused. */
typedef uint64_t penstock_stream;

/* A frame to receive into, or to send. Initialize it with PENSTOCK_FRAME_INIT. */
typedef struct {
  size_t struct_size; /* the library touches nothing beyond it */

  void *data;   /* read-only, on the GPU below */
  int32_t gpu;  /* an index, or PENSTOCK_HOST */
  int32_t ndim; /* up to 8 when sending */
  char type[16]; /* of the elements: "uint8", "float32", ... */
  int64_t shape[PENSTOCK_MAX_DIMENSIONS];
  int64_t strides[PENSTOCK_MAX_DIMENSIONS]; /* in bytes */
  uint32_t packed;                          /* when sending: the elements have no gaps, so ignore strides */

  uint32_t flags; /* the high 16 bits are the user's */
  uint64_t sequence;
  int64_t captured_ns;  /* since 1970, or by the format's clock; when sending, 0 means now, unless ingested_ns is given */
  char traceparent[56]; /* in the W3C's form, or empty */
  uint64_t metadata_size;
  uint8_t metadata[64];

  /* Only for a frame that was received. */
  uint64_t size;          /* the bytes at data */
  uint64_t format_number; /* frames with the same number have the same format */
  uint64_t lease;         /* identifies the frame to penstock_release */

  /* The time from which latency is measured, since 1970 by this host's clock: when a live frame was captured,
   * or when a recorded one was read. When sending, 0 means captured_ns if that is recent, and otherwise now. */
  int64_t ingested_ns;
} penstock_frame;

#define PENSTOCK_FRAME_INIT \
  {sizeof(penstock_frame), NULL, PENSTOCK_HOST, 0, "", {0}, {0}, 1, 0, PENSTOCK_NEXT_SEQUENCE, 0, "", 0, {0}, 0, 0, 0, 0}

/* Connect to NATS, and run the stream in the background. The options are a NULL-terminated list of
 * "NAME=VALUE" strings, or NULL for none: see docs/guides/python.md. */
int penstock_subscribe(const char *name, const char *const *options, penstock_stream *stream);
int penstock_publish(const char *name, const char *const *options, penstock_stream *stream);

/* Waits for the next frame. Its bytes are ready for the host and for any CUDA stream, and stay
 * valid until it is released, even after the stream is closed. After the last frame it returns
 * PENSTOCK_END, or PENSTOCK_FRAMES_MISSING if a lossless subscription did not get them all. */
int penstock_receive(penstock_stream stream, penstock_frame *frame, int64_t timeout_ns);

/* Gives a frame's slot back, once the work so far on each of the CUDA streams has finished. NULL
 * stands for PENSTOCK_ANY_STREAM; any other list with a count of 0 says that no work reads the frame.
 * It does not wait. No stream may be capturing a graph. For a frame on the host the streams are ignored. */
int penstock_release(const penstock_frame *frame, const uintptr_t *cuda_streams, size_t count);

/* Waits for the first consumers and for a slot, copies the frame there, and sends it. Data on a GPU
 * is read after the work so far on the CUDA stream, and the timeout does not apply to that wait. On return
 * the data is no longer in use. */
int penstock_send(penstock_stream stream, const penstock_frame *frame, uintptr_t cuda_stream, int64_t timeout_ns);

/* A subscriber leaves the stream. A publisher ends it, and waits until the consumers have received every
 * frame; PENSTOCK_FRAMES_MISSING means that a lossless consumer failed before that. If failure is neither NULL
 * nor empty, a publisher's consumers fail with that text, or a subscriber's producer is told that it failed. */
int penstock_end(penstock_stream stream, const char *failure, int64_t timeout_ns);

/* Frees the handle, and wakes the calls that wait on it. Without penstock_end before it, a
 * publisher's consumers find that their producer was lost. */
int penstock_close(penstock_stream stream);

/* Return JSON, which the caller must free(). The first gives the format of a frame that is held. The second
 * gives the counts, drops and path of a stream, as the commands' --report writes them. */
int penstock_format(const penstock_frame *frame, char **json);
int penstock_report(penstock_stream stream, char **json);

/* Explains this thread's last error. The text is valid until the thread's next error. */
const char *penstock_error(void);

/* The library's version. */
const char *penstock_version(void);

#ifdef __cplusplus
}
#endif

#endif
