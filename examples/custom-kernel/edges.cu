// The strength of the edge at each pixel of an 8-bit luma plane.
extern "C" __global__ void edges(unsigned char *out, const unsigned char *in, int n, int width) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int x = i % width, y = i / width;
  const unsigned char *p = in + i;
  int across = x ? abs(p[0] - p[-1]) : 0, down = y ? abs(p[0] - p[-width]) : 0;
  out[i] = min(4 * (across + down), 255);
}
