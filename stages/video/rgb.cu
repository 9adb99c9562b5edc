// Converts a frame of any layout to packed RGB or a planar tensor, in one launch: video_resize does
// any frame, and video_convert, faster, the usual ones that keep their size.
// convert.go is the same arithmetic on the host.

#include <cuda_fp16.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;

#define INLINE static __device__ __forceinline__

enum { BYTE, WORD, BIG10, V210 };  // coding, in pixels.go
enum { PACKED, HALF, FLOAT };      // target, in convert.go
enum { THREADS = 256, RUN = 8, TILE_ROWS = 4 };

// One output row or column is the sum of count samples from first. Sample k weighs
// max(0, 1 - |distance + k * slope|) * norm.
struct __align__(16) Tap {
  int first, count;
  float distance, norm;
};

// Plan is filled, word for word, by kernel.args in kernel.go. Index 0 is luma and 1 is chroma.
struct Plan {
  const u8 *src;
  u8 *dst;
  const Tap *taps;  // luma columns, chroma columns, luma rows, chroma rows
  int offset[3], stride[3], first[3];
  int step[2], width[2], height[2];
  int coding, outWidth, outHeight, shift, subX, subY, target;
  float matrix[3][4];  // from samples as weigh() scales them
  float scale[3], bias[3];
  float toPrevious[2], toNext[2];  // what an even or odd pixel takes from the neighbouring chroma, in x and y
  float slopeX[2], slopeY[2];
  int tileWidth, planes, pitch[2];  // pitch: floats in a row of a plane's tile
};
static_assert(sizeof(Plan) == 232, "kernel.args must match");

// An integer's bits, read as a float, are a subnormal number in proportion to it. Multiplying by a
// weight times BIG converts and weighs it in one full-speed instruction, giving v * weight / 2^23.
#define BIG 0x1p126f
INLINE float weigh(u32 v, float bigWeight, float sum = 0) { return fmaf(__uint_as_float(v), bigWeight, sum); }

template <int CODING> INLINE u32 value(const u8 *row, u32 n, int shift) {
  if (CODING == BYTE) return __ldg(row + n);
  if (CODING == WORD) return (u32)__ldg((const u16 *)row + n) >> shift;
  if (CODING == V210) return __ldg((const u32 *)row + n / 3) >> n % 3 * 10 & 1023;
  const u8 *at = row + n / 4 * 5 + n % 4;
  return ((u32)__ldg(at) << 8 | __ldg(at + 1)) >> (6 - n % 4 * 2) & 1023;
}

INLINE float channel(const Plan &p, int c, float y, float u, float v) {
  const float *m = p.matrix[c];
  return fmaf(__saturatef(fmaf(m[0], y, fmaf(m[1], u, fmaf(m[2], v, m[3])))), p.scale[c], p.bias[c]);
}

// Adding 2^23 rounds to the nearest integer and leaves it in the low bits.
INLINE u32 toByte(float v) { return __float_as_uint(v + 0x1p23f) & 255; }

INLINE u32 toHalves(float a, float b) {
  return __half_as_ushort(__float2half_rn(a)) | (u32)__half_as_ushort(__float2half_rn(b)) << 16;
}

INLINE void store(const Plan &p, u32 pixel, float r, float g, float b) {
  u32 area = p.outWidth * p.outHeight;
  if (p.target == HALF) {
    __half *out = (__half *)p.dst + pixel;
    out[0] = __float2half_rn(r), out[area] = __float2half_rn(g), out[2 * area] = __float2half_rn(b);
  } else if (p.target == FLOAT) {
    float *out = (float *)p.dst + pixel;
    out[0] = r, out[area] = g, out[2 * area] = b;
  } else {
    u8 *out = p.dst + 3 * pixel;
    out[0] = toByte(r), out[1] = toByte(g), out[2] = toByte(b);
  }
}

INLINE void storeRun(const Plan &p, int x, int y, const float (&v)[3][RUN]) {
  u32 pixel = y * p.outWidth + x, area = p.outWidth * p.outHeight;
  if (p.target == HALF) {
#pragma unroll
    for (int c = 0; c < 3; c++)
      *(uint4 *)((__half *)p.dst + c * area + pixel) = make_uint4(
          toHalves(v[c][0], v[c][1]), toHalves(v[c][2], v[c][3]), toHalves(v[c][4], v[c][5]), toHalves(v[c][6], v[c][7]));
  } else if (p.target == FLOAT) {
#pragma unroll
    for (int c = 0; c < 3; c++) {
      float4 *out = (float4 *)((float *)p.dst + c * area + pixel);
      out[0] = make_float4(v[c][0], v[c][1], v[c][2], v[c][3]);
      out[1] = make_float4(v[c][4], v[c][5], v[c][6], v[c][7]);
    }
  } else {
    u32 words[6] = {};
#pragma unroll
    for (int i = 0; i < 3 * RUN; i++) words[i / 4] |= toByte(v[i % 3][i / 3]) << i % 4 * 8;
#pragma unroll
    for (int i = 0; i < 3; i++) ((uint2 *)(p.dst + 3 * pixel))[i] = make_uint2(words[2 * i], words[2 * i + 1]);
  }
}

// readRun adds N weighted samples of a row, from sample x, to out. With a MARGIN it also reads one on
// each side. The width is a multiple of RUN, so only those two can lie outside the row.
template <int CODING, int STEP, int N, int MARGIN>
INLINE void readRun(const Plan &p, int c, int x, int y, float bigWeight, float *out) {
  const u8 *row = p.src + (p.offset[c] + y * p.stride[c]);
  int n = x * STEP, first = CODING < BIG10 ? p.first[c] : c == 2 ? 2 : 1 - c;
  // Moving the pointer, where a whole number of bytes allows it, makes each index a constant.
  if (CODING < BIG10) row += (n + first) << CODING, n = first = 0;
  if (CODING == BIG10) row += n / 4 * 5, n = 0;
#pragma unroll
  for (int i = 0; i < N; i++) out[MARGIN + i] = weigh(value<CODING>(row, n + first + i * STEP, p.shift), bigWeight, out[MARGIN + i]);
  if (!MARGIN) return;
  int before = x > 0, after = x + N < p.width[1];
  if (CODING == V210) {
    out[0] = weigh(value<V210>(row, n + first - before * STEP, 0), bigWeight, out[0]);
    out[N + 1] = weigh(value<V210>(row, n + first + (N - 1 + after) * STEP, 0), bigWeight, out[N + 1]);
  } else {
    const int bytes = CODING == BIG10 ? 5 : STEP << CODING;
    out[0] = weigh(value<CODING>(row - before * bytes, first, p.shift), bigWeight, out[0]);
    out[N + 1] = weigh(value<CODING>(row + after * bytes, first + (N - 1) * STEP, p.shift), bigWeight, out[N + 1]);
  }
}

// readPixels gives Y, Cb and Cr for RUN pixels. SUB is 1 where two pixels of a row share their chroma.
template <int CODING, int LUMA_STEP, int CHROMA_STEP, int SUB>
INLINE void readPixels(const Plan &p, int x, int y, float (&v)[3][RUN]) {
  const int N = RUN >> SUB;
  float chroma[2][N + 2 * SUB] = {};
  readRun<CODING, LUMA_STEP, RUN, 0>(p, 0, x, y, BIG, v[0]);
  if (SUB && LUMA_STEP == 1 && p.subY) {
    int other = min(max(y / 2 + (y & 1 ? 1 : -1), 0), p.height[1] - 1);
    float share = (y & 1 ? p.toNext[1] : p.toPrevious[1]) * BIG;
#pragma unroll
    for (int c = 0; c < 2; c++) {
      readRun<CODING, CHROMA_STEP, N, SUB>(p, c + 1, x >> SUB, y / 2, BIG - share, chroma[c]);
      readRun<CODING, CHROMA_STEP, N, SUB>(p, c + 1, x >> SUB, other, share, chroma[c]);
    }
  } else {
#pragma unroll
    for (int c = 0; c < 2; c++) readRun<CODING, CHROMA_STEP, N, SUB>(p, c + 1, x >> SUB, y, BIG, chroma[c]);
  }
#pragma unroll
  for (int c = 0; c < 2; c++)
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const float *own = &chroma[c][(i >> SUB) + SUB];
      v[c + 1][i] = !SUB ? *own : fmaf(own[i & 1 ? 1 : -1] - *own, i & 1 ? p.toNext[0] : p.toPrevious[0], *own);
    }
}

// A thread converts RUN pixels of a row. It needs a width that is a multiple of RUN, and no 4:1:1.
extern "C" __global__ void __launch_bounds__(THREADS) video_convert(const Plan p) {
  int x = (blockIdx.x * blockDim.x + threadIdx.x) * RUN, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= p.outWidth || y >= p.outHeight) return;
  float in[3][RUN] = {}, out[3][RUN];
  int step = p.step[1];
  if (p.coding == BYTE) {
    if (step == 1 && p.subX) readPixels<BYTE, 1, 1, 1>(p, x, y, in);
    else if (step == 1) readPixels<BYTE, 1, 1, 0>(p, x, y, in);
    else if (step == 2) readPixels<BYTE, 1, 2, 1>(p, x, y, in);
    else if (step == 3) readPixels<BYTE, 3, 3, 0>(p, x, y, in);
    else readPixels<BYTE, 2, 4, 1>(p, x, y, in);
  } else if (p.coding == WORD) {
    if (step == 2) readPixels<WORD, 1, 2, 1>(p, x, y, in);
    else if (p.subX) readPixels<WORD, 1, 1, 1>(p, x, y, in);
    else readPixels<WORD, 1, 1, 0>(p, x, y, in);
  } else if (p.coding == BIG10) {
    readPixels<BIG10, 2, 4, 1>(p, x, y, in);
  } else {
    readPixels<V210, 2, 4, 1>(p, x, y, in);
  }
#pragma unroll
  for (int c = 0; c < 3; c++)
#pragma unroll
    for (int i = 0; i < RUN; i++) out[c][i] = channel(p, c, in[0][i], in[1][i], in[2][i]);
  storeRun(p, x, y, out);
}

// Resizing filters each plane down its columns into shared memory, then across. Going down, a row is
// just values, whatever component each belongs to, so a thread takes a GROUP of them in wide loads.
template <int CODING> struct Group {
  enum { VALUES = CODING == V210 ? 12 : 8, BYTES = CODING == BYTE ? 8 : CODING == BIG10 ? 10 : 16, ALIGN = CODING == BIG10 ? 2 : BYTES };
};

template <int CODING> INLINE void readGroup(const u8 *at, int shift, u32 *v) {
  if (CODING == BYTE) {
    uint2 w = __ldg((const uint2 *)at);
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = __byte_perm(i < 4 ? w.x : w.y, 0, 0x4440 + i % 4);
  } else if (CODING == BIG10) {
    u32 w[5];
#pragma unroll
    for (int i = 0; i < 5; i++) w[i] = __ldg((const u16 *)at + i);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      int byte = i + i / 4;
      v[i] = (byte % 2 ? __byte_perm(w[byte / 2], w[(byte + 1) / 2], 0x2214) : __byte_perm(w[byte / 2], 0, 0x2201)) >> (6 - i % 4 * 2) & 1023;
    }
  } else {
    uint4 q = __ldg((const uint4 *)at);
    u32 w[4] = {q.x, q.y, q.z, q.w};
#pragma unroll
    for (int i = 0; i < Group<CODING>::VALUES; i++)
      v[i] = CODING == V210 ? w[i / 3] >> i % 3 * 10 & 1023 : (w[i / 2] >> i % 2 * 16 & 65535) >> shift;
  }
}

// filterDown fills a plane's tile: TILE_ROWS rows of values from lo, a multiple of a group, up to hi.
template <int CODING> INLINE void filterDown(const Plan &p, int plane, int lo, int hi, int item, float *tile) {
  typedef Group<CODING> G;
  int kind = plane > 0, stride = kind ? p.stride[1] : p.stride[0];
  int offset = plane == 2 ? p.offset[2] : kind ? p.offset[1] : p.offset[0];
  int r = item % TILE_ROWS, n = lo + item / TILE_ROWS * G::VALUES, y = blockIdx.y * TILE_ROWS + r;
  if (y >= p.outHeight) return;
  Tap t = p.taps[2 * p.outWidth + kind * p.outHeight + y];
  const u8 *row = p.src + (offset + t.first * stride);
  float sum[G::VALUES] = {}, slope = kind ? p.slopeY[1] : p.slopeY[0], norm = t.norm * BIG;
  int at = n / G::VALUES * G::BYTES;
  if (((size_t)row | stride) % G::ALIGN == 0 && at + G::BYTES <= stride) {
#pragma unroll 4
    for (int k = 0; k < t.count; k++) {
      u32 v[G::VALUES];
      readGroup<CODING>(row + (at + k * stride), p.shift, v);
      float w = __saturatef(1 - fabsf(fmaf(k, slope, t.distance))) * norm;
#pragma unroll
      for (int i = 0; i < G::VALUES; i++) sum[i] = weigh(v[i], w, sum[i]);
    }
  } else {
#pragma unroll 1
    for (int k = 0; k < t.count; k++) {
      float w = __saturatef(1 - fabsf(fmaf(k, slope, t.distance))) * norm;
#pragma unroll
      for (int i = 0; i < G::VALUES; i++) sum[i] = weigh(value<CODING>(row + k * stride, min(n + i, hi), p.shift), w, sum[i]);
    }
  }
  float4 *out = (float4 *)(tile + r * (kind ? p.pitch[1] : p.pitch[0]) + n - lo);
#pragma unroll
  for (int i = 0; i < G::VALUES; i += 4) out[i / 4] = make_float4(sum[i], sum[i + 1], sum[i + 2], sum[i + 3]);
}

extern __shared__ float4 tiles[];

// A block makes tileWidth columns of TILE_ROWS rows.
template <int CODING> INLINE void resize(const Plan &p) {
  const int VALUES = Group<CODING>::VALUES;
  int left = blockIdx.x * p.tileWidth, right = min(left + p.tileWidth, p.outWidth) - 1;

  // The values that the tile needs, from the plane that has luma and from those that have only chroma.
  int lo[2], hi[2], items[2];
#pragma unroll
  for (int kind = 0; kind < 2; kind++) {
    Tap a = p.taps[kind * p.outWidth + left], b = p.taps[kind * p.outWidth + right];
    lo[kind] = a.first * p.step[kind];
    hi[kind] = (b.first + b.count - 1) * p.step[kind] + (kind ? max(p.first[1], p.first[2]) : p.first[0]);
  }
  if (p.planes == 1) lo[0] = lo[1] = min(lo[0], lo[1]), hi[0] = hi[1] = max(hi[0], hi[1]);
#pragma unroll
  for (int kind = 0; kind < 2; kind++) {
    lo[kind] -= (u32)lo[kind] % VALUES;
    items[kind] = ((u32)(hi[kind] - lo[kind]) / VALUES + 1) * TILE_ROWS;
  }
  float *tile[3];
  tile[0] = (float *)tiles;
  tile[1] = tile[0] + (p.planes > 1) * TILE_ROWS * p.pitch[0];
  tile[2] = tile[1] + (p.planes > 2) * TILE_ROWS * p.pitch[1];
  for (int i = threadIdx.x; i < items[0] + (p.planes - 1) * items[1]; i += blockDim.x) {
    int plane = (i >= items[0]) + (i >= items[0] + items[1]);
    filterDown<CODING>(p, plane, plane ? lo[1] : lo[0], plane ? hi[1] : hi[0], plane ? i - items[0] - (plane - 1) * items[1] : i,
                       plane == 0 ? tile[0] : plane == 1 ? tile[1] : tile[2]);
  }
  __syncthreads();

  for (int x = left + threadIdx.x; x <= right; x += blockDim.x) {
    float sum[3][TILE_ROWS] = {};
#pragma unroll
    for (int kind = 0; kind < 2; kind++) {
      Tap t = p.taps[kind * p.outWidth + x];
      int n = t.first * p.step[kind] - lo[kind];
#pragma unroll 2
      for (int k = 0; k < t.count; k++, n += p.step[kind]) {
        float w = __saturatef(1 - fabsf(fmaf(k, p.slopeX[kind], t.distance))) * t.norm;
#pragma unroll
        for (int c = kind; c <= 2 * kind; c++)
#pragma unroll
          for (int r = 0; r < TILE_ROWS; r++) sum[c][r] = fmaf(tile[c][r * p.pitch[kind] + n + p.first[c]], w, sum[c][r]);
      }
    }
#pragma unroll
    for (int r = 0; r < TILE_ROWS; r++) {
      int y = blockIdx.y * TILE_ROWS + r;
      float a = sum[0][r], b = sum[1][r], c = sum[2][r];
      if (y < p.outHeight) store(p, y * p.outWidth + x, channel(p, 0, a, b, c), channel(p, 1, a, b, c), channel(p, 2, a, b, c));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) video_resize(const Plan p) {
  if (p.coding == BYTE) resize<BYTE>(p);
  else if (p.coding == WORD) resize<WORD>(p);
  else if (p.coding == BIG10) resize<BIG10>(p);
  else resize<V210>(p);
}
