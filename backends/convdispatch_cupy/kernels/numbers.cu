// Arithmetic that every kernel shares. The host defines ELEMENT, VALUE and INDEX.

#define INLINE __device__ __forceinline__

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imag;
  INLINE Complex operator+(Complex other) const { return {real + other.real, imag + other.imag}; }
  INLINE void operator+=(Complex other) { *this = *this + other; }
  INLINE Complex operator/(Real divisor) const { return {real / divisor, imag / divisor}; }
  INLINE Complex operator*(Complex other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
};

// The 16-bit types only convert to and from float, rounding to nearest even.
extern "C" __device__ float __nv_half2float(unsigned short);
extern "C" __device__ unsigned short __nv_float2half_rn(float);

struct Float16 {
  unsigned short bits;
  Float16() = default;
  INLINE Float16(float value) : bits(__nv_float2half_rn(value)) {}
  INLINE operator float() const { return __nv_half2float(bits); }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  INLINE BFloat16(float value) {
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  INLINE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

#ifndef RESULT
#define RESULT Element
#endif

using Element = ELEMENT;  // in the operands
using Value = VALUE;      // in arithmetic
using Result = RESULT;    // in the first pass of split-K
using Index = INDEX;
// Offsets are unsigned, so that an intermediate offset into the padding may wrap around.
using Offset = unsigned INDEX;

constexpr int WARP = 32;
constexpr Offset NO_OFFSET = ~Offset(0);

INLINE Index get_minimum(Index a, Index b) { return a < b ? a : b; }
INLINE bool is_in_range(Index position, Index size) { return Offset(position) < Offset(size); }

// A positive divisor with a precomputed multiplier, so that a 32-bit division is one
// multiplication.
struct Divisor {
  Index value;
  Offset multiplier, shift;

  INLINE operator Index() const { return value; }
  INLINE Index divide(Index dividend) const {  // dividend >= 0
    if constexpr (sizeof(Index) == 8) return dividend / value;
    else return (__umulhi(dividend, multiplier) + dividend) >> shift;
  }
  INLINE Index floor_divide(Index dividend) const {
    return dividend < 0 ? ~divide(~dividend) : divide(dividend);
  }
  INLINE Index get_remainder(Index dividend) const {
    return dividend - floor_divide(dividend) * value;
  }
};

// Removes and returns the fastest digit of a flat index.
INLINE Index pop_digit(Index& flat, const Divisor& size) {
  const Index rest = size.divide(flat), digit = flat - rest * size;
  flat = rest;
  return digit;
}

// N two-level blocked sums. The error of a single accumulator grows with the number of terms.
template <int N, int BLOCK_STEPS>
struct BlockedSums {
  Value inner[N] = {}, outer[N] = {};
  int steps = 0;

  INLINE void count_step() {
    if (++steps < BLOCK_STEPS) return;
    steps = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) outer[i] += inner[i], inner[i] = {};
  }
  INLINE Value get_total(int i) const { return outer[i] + inner[i]; }
};

// One three-level blocked sum, for any number of terms.
struct LongSum {
  static constexpr unsigned BLOCK_TERMS = 128;
  Value inner = {}, middle = {}, outer = {};
  unsigned count = 0;

  INLINE void add(Value term) {
    inner += term;
    if (++count % BLOCK_TERMS) return;
    middle += inner, inner = {};
    if (count % (BLOCK_TERMS * BLOCK_TERMS) == 0) outer += middle, middle = {};
  }
  INLINE Value get_total() const { return outer + (middle + inner); }
};

template <class Real>
INLINE Real shuffle_xor(Real value, int distance) {
  return __shfl_xor_sync(0xffffffff, value, distance);
}

template <class Real>
INLINE Complex<Real> shuffle_xor(Complex<Real> value, int distance) {
  return {shuffle_xor(value.real, distance), shuffle_xor(value.imag, distance)};
}

// Sums over each aligned set of `lanes` threads, in a fixed order. The whole warp must call it.
INLINE Value sum_over_lanes(Value value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

// A launch with a `condition` is a fallback, which runs only if an earlier kernel has set it.
INLINE bool is_skipped(const int* condition) { return condition && !*condition; }

// The index of this thread's task, where each task has `lanes` threads.
INLINE Index get_task_index(int lanes = 1) {
  return Index(blockIdx.x) * Index(blockDim.x / lanes) + Index(threadIdx.x / lanes);
}
