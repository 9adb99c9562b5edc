// The test pattern. pattern.go has the same arithmetic for the host.
typedef unsigned long long u64;

static __device__ u64 word(u64 sequence, u64 i) {
  u64 x = (sequence + 1) * 0x9e3779b97f4a7c15ull + i * 0xd1b54a32d192ed03ull;
  return x ^ (x >> 29);
}

static __device__ u64 first() { return blockIdx.x * (u64)blockDim.x + threadIdx.x; }
static __device__ u64 step() { return gridDim.x * (u64)blockDim.x; }

// Frames start on 8-byte boundaries, and may end anywhere.
extern "C" __global__ void pattern_fill(unsigned char *frame, u64 n, u64 sequence) {
  for (u64 i = first(); i < n / 8; i += step()) ((u64 *)frame)[i] = word(sequence, i);
  if (first() < n % 8) frame[n / 8 * 8 + first()] = word(sequence, n / 8) >> 8 * first();
}

// Writes the first n bytes, at most 8, of each of count frames. One thread takes one frame.
extern "C" __global__ void pattern_stamp(unsigned char *frames, u64 stride, u64 count, u64 n, u64 sequence) {
  u64 k = first();
  for (u64 i = 0; k < count && i < n; i++) frames[k * stride + i] = word(sequence + k, 0) >> 8 * i;
}

// Leaves in *wrong one more than the offset of some word that is wrong, if any is.
extern "C" __global__ void pattern_check(const unsigned char *frame, u64 n, u64 sequence, u64 *wrong) {
  for (u64 i = first(); i < n / 8; i += step()) {
    if (((const u64 *)frame)[i] != word(sequence, i)) {
      *wrong = 8 * i + 1;
      return;
    }
  }
  if (first() < n % 8 && frame[n / 8 * 8 + first()] != (unsigned char)(word(sequence, n / 8) >> 8 * first())) *wrong = n / 8 * 8 + 1;
}
