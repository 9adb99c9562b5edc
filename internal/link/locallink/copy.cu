// Copies a frame, and tells the consumer's CPU so. signal_linux.go launches it.
typedef unsigned long long u64;

// For each lane, how many blocks of the running copy have finished.
__device__ unsigned blocks_done[4];

// dst and src are aligned to 16 bytes. A block has 256 threads, and copies 16 KiB. signal is in host memory: its first word
// becomes the ticket when the copy begins, and its second when every byte has been written.
extern "C" __global__ void copy_and_signal(uint4 *dst, const uint4 *src, u64 n, volatile u64 *signal, u64 ticket, unsigned lane) {
  if (blockIdx.x == 0 && threadIdx.x == 0) signal[0] = ticket;
  u64 first = blockIdx.x * 1024ull + threadIdx.x, words = n / 16;
  uint4 v[4];
  for (int i = 0; i < 4; i++)
    if (first + 256 * i < words) v[i] = src[first + 256 * i];
  for (int i = 0; i < 4; i++)
    if (first + 256 * i < words) dst[first + 256 * i] = v[i];
  if (first < n % 16) ((char *)(dst + words))[first] = ((const char *)(src + words))[first];

  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence(); // the block's writes come before its count
  if (atomicInc(&blocks_done[lane], gridDim.x - 1) == gridDim.x - 1) { // the last block, which also resets the count
    __threadfence_system();
    signal[1] = ticket;
  }
}
