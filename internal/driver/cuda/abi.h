// The parts of the CUDA driver ABI in use. abi_test.go checks them against cuda.h.
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int type, id;
} ps_location;

typedef struct {
  int type, handle_types;
  ps_location location;
  void *win32;
  struct {
    unsigned char compression, gpudirect;
    unsigned short usage;
    unsigned char reserved[4];
  } flags;
} ps_allocation;

typedef struct {
  ps_location location;
  int flags;
} ps_access;

enum {
  PS_NOT_READY = 600,
  PS_NOT_SUPPORTED = 801,
  PS_ALLOCATION_PINNED = 1,
  PS_HANDLE_FD = 1,
  PS_LOCATION_DEVICE = 1,
  PS_ACCESS_READ = 1,
  PS_ACCESS_READ_WRITE = 3,
  PS_RANGE_DMA_BUF = 1,
  PS_STREAM_NON_BLOCKING = 1,
  PS_EVENT_NO_TIMING = 2,
  PS_PIN_PORTABLE = 1,
  PS_PIN_MAPPED = 2,
  PS_HOST_PORTABLE = 1,
  PS_HOST_MAPPED = 2,
  PS_FLUSH_CURRENT_CONTEXT = 0,
  PS_FLUSH_TO_OWNER = 100,
  PS_POINTER_DEVICE = 9,
  PS_JIT_ERROR_LOG = 5,
  PS_JIT_ERROR_LOG_SIZE = 6,
  PS_LAUNCH_PARAMS = 1,
  PS_LAUNCH_PARAMS_SIZE = 2,
};
