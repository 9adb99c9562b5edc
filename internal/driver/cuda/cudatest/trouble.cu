// Kernels that delay a stream or fault on purpose. trouble.go has their Go versions for the mock GPU.
typedef unsigned long long u64;

static __device__ u64 now() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}

extern "C" __global__ void test_delay(u64 nanoseconds) {
  for (u64 start = now(); now() - start < nanoseconds;) {
  }
}

// Stores a word at any address, and so faults if that is a bad one.
extern "C" __global__ void test_store(u64 *at, u64 word) { *at = word; }
