// A mock cuFFT, with cufft.h's signatures. It transforms nothing, but logs each call with its current context.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

int cuCtxGetCurrent(uintptr_t *context);

static char calls[1024];
const char *mock_calls(void) { return calls; }

#define LOG(format, ...)     \
  uintptr_t context;         \
  cuCtxGetCurrent(&context); \
  snprintf(calls + strlen(calls), sizeof calls - strlen(calls), "%lu: " format "\n", context, __VA_ARGS__)

int cufftPlanMany(int *plan, int rank, int *n, int *inembed, int istride, int idist, int *onembed, int ostride, int odist, int type, int batch) {
  if (inembed || onembed || istride != 1 || ostride != 1 || idist || odist) return 4;
  if (batch > 1000) return 2;
  LOG("plan rank %d, %d to %d, type %#x, batch %d", rank, n[0], n[rank - 1], type, batch);
  return *plan = 9, 0;
}

int cufftSetStream(int plan, uintptr_t stream) {
  LOG("stream %d %lu", plan, stream);
  return 0;
}

int cufftExecC2C(int plan, uintptr_t in, uintptr_t out, int direction) {
  LOG("exec %d %#lx %#lx %d", plan, in, out, direction);
  return 0;
}

int cufftDestroy(int plan) {
  LOG("destroy %d", plan);
  return 0;
}
