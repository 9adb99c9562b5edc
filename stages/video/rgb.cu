// The kernels that convert one frame. convert_gpu.go launches them.

#include "resize.cuh"
#include "run.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 12) video_convert(const Buffers b, const Plan p) {
  convertRun(p, p.coding, b.src, b.dst, blockIdx.x, blockIdx.y);
}

// Each coding has its own kernel, so that it is given only the registers that it needs. With six blocks on each
// multiprocessor, an H100 runs all those of a 4K frame at once.
#define RESIZE(name, CODING)                                                                     \
  extern "C" __global__ void __launch_bounds__(THREADS, 6) name(const Buffers b, const Plan p) { \
    resize<CODING, 6>(p, b, blockIdx.x, blockIdx.y);                                             \
  }
RESIZE(video_resize_byte, BYTE)
RESIZE(video_resize_word, WORD)
RESIZE(video_resize_big10, BIG10)
RESIZE(video_resize_v210, V210)
