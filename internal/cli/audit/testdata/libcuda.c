// A mock CUDA driver: its functions have the real names and arguments, and do nothing.
#define COPY(name) int name(void *a, void *b, unsigned long n) { return 0; }
COPY(cuMemcpyAsync) COPY(cuMemcpyHtoD_v2_ptds) COPY(cuMemcpy2DAsync_v2) COPY(cuMemcpy3D_v2) COPY(cuMemcpyBatchAsync)
int cuMemcpyAsync_ptsz(void *, void *, unsigned long) __attribute__((alias("cuMemcpyAsync")));
