// The arithmetic of cpu/kernels.rs, in the same order. Without fused multiply-adds it gives the same bits.
// `make ptx` compiles it to kernels.ptx. No kernel uses shared memory or a barrier, so the tests can run this
// source on the host, one thread after another.

typedef unsigned long long u64;

enum Dtype : unsigned { FP32, BF16, FP16 };

// Elements of any type. Every thread takes the same branch, and the kernels wait on memory anyway.
template <class Bytes>
struct Array {
  Bytes* address;
  Dtype dtype;
};
typedef Array<const void> Source;
typedef Array<void> Target;

// A warp adds up the squares of one tile, which is this many consecutive elements of a segment, or its rest.
constexpr u64 TILE = 32768, WARP = 32;

// One of the arrays that are measured together, and how many tiles come before it.
struct Segment {
  Source array;
  u64 len, first_tile;
};

struct Table {
  const Segment* segments;
  u64 len;
};

struct Adam {
  float gradient_scale, coupled_decay, decay_factor, first_rate, second_keep, second_rate, step_size,
      second_correction, eps;
};

struct Sgd {
  float gradient_scale, weight_decay, lr, momentum, gradient_share;
  bool nesterov;
};

#ifdef __CUDACC__
__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline double sum_in_first_lane(double value) {
  for (unsigned distance = WARP / 2; distance; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  return value;
}
#endif

__device__ inline unsigned short to_bfloat(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Bytes>
__device__ inline float load(Array<Bytes> array, u64 at) {
  if (array.dtype == FP32) return ((float*)array.address)[at];
  unsigned short bits = ((unsigned short*)array.address)[at];
  return array.dtype == BF16 ? __uint_as_float((unsigned)bits << 16) : from_half(bits);
}

__device__ inline void store(Target array, u64 at, float value) {
  if (array.dtype == FP32) {
    ((float*)array.address)[at] = value;
  } else {
    ((unsigned short*)array.address)[at] = array.dtype == BF16 ? to_bfloat(value) : to_half(value);
  }
}

#define THREAD ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define FOR_EACH(at, len) for (u64 at = THREAD; at < len; at += (u64)gridDim.x * blockDim.x)

extern "C" __global__ void combine(u64 len, Target target, Source source, float keep) {
  FOR_EACH(at, len) store(target, at, keep == 0 ? load(source, at) : keep * load(target, at) + load(source, at));
}

extern "C" __global__ void scale(u64 len, Target array, float factor) {
  FOR_EACH(at, len) store(array, at, factor == 0 ? 0 : factor * load(array, at));
}

template <Dtype dtype>
__device__ inline double lane_squares(const void* address, u64 start, unsigned len) {
  double sum = 0;
#pragma unroll 8
  for (unsigned at = threadIdx.x % WARP; at < len; at += WARP) {
    double value = load(Source{address, dtype}, start + at);
    sum += value * value;
  }
  return sum;
}

// No finite float overflows a double when squared, so a sum is finite exactly if all its elements are.
// The order of addition depends on nothing but the segment's length.
extern "C" __global__ void squares(u64 tiles, Table table, double* sum_of_each_tile) {
  for (u64 tile = THREAD / WARP; tile < tiles; tile += (u64)gridDim.x * blockDim.x / WARP) {
    u64 low = 0;
    for (u64 high = table.len; high - low > 1;) {
      u64 middle = (low + high) / 2;
      if (table.segments[middle].first_tile <= tile) low = middle; else high = middle;
    }
    Segment segment = table.segments[low];
    u64 start = (tile - segment.first_tile) * TILE;
    unsigned len = segment.len - start < TILE ? segment.len - start : TILE;
    // A loop for each type, so that several loads of a thread are under way at once.
    double sum = segment.array.dtype == FP32   ? lane_squares<FP32>(segment.array.address, start, len)
                 : segment.array.dtype == BF16 ? lane_squares<BF16>(segment.array.address, start, len)
                                               : lane_squares<FP16>(segment.array.address, start, len);
    sum = sum_in_first_lane(sum);
    if (threadIdx.x % WARP == 0) sum_of_each_tile[tile] = sum;
  }
}

extern "C" __global__ void adam(u64 len, Adam rule, Source gradients, float* weights, float* firsts,
                                float* seconds, Target working) {
  FOR_EACH(at, len) {
    float gradient = rule.gradient_scale * load(gradients, at) + rule.coupled_decay * weights[at];
    float first = firsts[at] + rule.first_rate * (gradient - firsts[at]);
    float second = rule.second_keep * seconds[at] + rule.second_rate * gradient * gradient;
    float denominator = sqrtf(second) * rule.second_correction + rule.eps;
    float weight = rule.decay_factor * weights[at] - rule.step_size * first / denominator;
    firsts[at] = first, seconds[at] = second, weights[at] = weight;
    if (working.address) store(working, at, weight);
  }
}

extern "C" __global__ void sgd(u64 len, Sgd rule, Source gradients, float* weights, float* velocities,
                               Target working) {
  FOR_EACH(at, len) {
    float change = rule.gradient_scale * load(gradients, at) + rule.weight_decay * weights[at];
    if (velocities) {
      float velocity = velocities[at] = rule.momentum * velocities[at] + rule.gradient_share * change;
      change = rule.nesterov ? change + rule.momentum * velocity : velocity;
    }
    float weight = weights[at] -= rule.lr * change;
    if (working.address) store(working, at, weight);
  }
}
