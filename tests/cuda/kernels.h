// kernels.cu, as plain C++.
#pragma once
#include <cmath>
#include <cstring>

#define __device__
#define __global__
struct Dimension {
  unsigned x;
};
inline Dimension gridDim, blockDim, blockIdx, threadIdx;

template <class To, class From>
To same_bits(From value) {
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short to_half(float value) { return same_bits<unsigned short>(_Float16(value)); }

// Threads run backwards, so the first lane comes when the others have left their values.
inline double sum_in_first_lane(double value) {
  static double lanes[32];
  lanes[threadIdx.x % 32] = value;
  if (threadIdx.x % 32) return NAN;
  for (int distance = 16; distance; distance /= 2)
    for (int lane = 0; lane < distance; lane++) lanes[lane] += lanes[lane + distance];
  return lanes[0];
}

#include "kernels.cu"

inline size_t size_of(Dtype dtype) { return dtype == FP32 ? 4 : 2; }
