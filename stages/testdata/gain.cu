// A user's kernel, for the tests of stages.Kernel.
extern "C" __global__ void test_gain(short *out, const unsigned char *in, int n, int gain) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = in[i] * gain;
}
