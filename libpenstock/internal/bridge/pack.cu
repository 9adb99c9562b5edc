// The dimensions of an array, innermost first, with strides in bytes.
struct Dimensions {
  struct {
    long long length, stride;
  } of[9];
};

// Each thread copies one element, by bytes, as the source may have any alignment.
extern "C" __global__ void penstock_pack(unsigned char *out, const unsigned char *in, unsigned n, unsigned size, Dimensions d) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  out += i * size;
#pragma unroll
  for (int k = 0; k < 9; k++) {
    unsigned length = d.of[k].length;
    in += i % length * d.of[k].stride;
    i /= length;
  }
#pragma unroll 1
  for (unsigned b = 0; b < size; b++) out[b] = in[b];
}
