// What a CUDA source file may assume, for g++. `scheduler.cpp` implements it.

struct Dim3 {
  unsigned x, y, z;
};

// One parameter of a kernel. Kinds: 'r' and 'w' point to const and to mutable, 'v' is a value,
// and 'm' points to volatile, which declares that several threads may write one element.
// Types, of the value or of what is pointed to, are NumPy's kinds, and 'V' for any structure.
struct Parameter {
  char kind, type;
  int size;
};

// The distance of a shuffle that gives every lane one bit from each.
constexpr int BALLOT = -1;

extern "C" {
[[gnu::const]] Dim3 emulated_thread(), emulated_block(), emulated_block_size();
void emulated_barrier(int line);
unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int distance);
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));
}

#ifndef SCHEDULER
#define __global__ __attribute__((flatten))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define threadIdx emulated_thread()
#define blockIdx emulated_block()
#define blockDim emulated_block_size()
#define __syncthreads() emulated_barrier(__LINE__)

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
extern "C" inline float __nv_half2float(unsigned short bits) {
  return __builtin_bit_cast(_Float16, bits);
}
extern "C" inline unsigned short __nv_float2half_rn(float value) {
  return __builtin_bit_cast(unsigned short, _Float16(value));
}
inline float fabs(float value) { return __builtin_fabsf(value); }
inline double fabs(double value) { return __builtin_fabs(value); }

inline int __double2hiint(double value) { return __builtin_bit_cast(long, value) >> 32; }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, long(high) << 32 | unsigned(low));
}

// Threads run one at a time, so these need no lock. Their target must be a volatile array.
inline void atomicMax(int* address, int value) { *address = value > *address ? value : *address; }
inline void atomicOr(int* address, int value) { *address |= value; }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

template <class T>
__forceinline__ T __ldg(const T* address) { return *address; }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  static_assert(!__is_class(T), "CUDA shuffles numbers only");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulated_shuffle(mask, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  return emulated_shuffle(mask, predicate, BALLOT);
}

namespace emulation {

template <class T>
constexpr char type_of() {
  if constexpr (__is_class(T)) return 'V';
  else if constexpr (__is_same(T, bool)) return 'b';
  else return T(0.5) != 0 ? 'f' : T(-1) < 0 ? 'i' : 'u';
}
template <class T> constexpr Parameter describe = {'v', type_of<T>(), sizeof(T)};
template <class T> constexpr Parameter describe<T*> = {'w', type_of<T>(), sizeof(T)};
template <class T> constexpr Parameter describe<volatile T*> = {'m', type_of<T>(), sizeof(T)};
template <class T> constexpr Parameter describe<const T*> = {'r', type_of<T>(), sizeof(T)};

template <class... Types>
int signature(void (*)(Types...), Parameter* parameters) {
  int count = 0;
  ((parameters[count++] = describe<Types>), ...);
  return count;
}

template <class... Types>
struct Caller {
  template <int... I>
  __attribute__((no_sanitize("thread"))) static void call(void (*kernel)(Types...), void** values) {
    kernel(*static_cast<Types*>(values[I])...);
  }
};

template <class... Types>
void call(void (*kernel)(Types...), void** values) {
  Caller<Types...>::template call<__integer_pack(int(sizeof...(Types)))...>(kernel, values);
}

}  // namespace emulation

#define UNCHECKED extern "C" __attribute__((no_sanitize("thread")))
#define EXPORT(kernel, max_threads)                                                             \
  UNCHECKED int kernel##_signature(Parameter* out) { return emulation::signature(kernel, out); } \
  UNCHECKED void kernel##_call(void** values) { emulation::call(kernel, values); }               \
  UNCHECKED int kernel##_max_threads() { return max_threads; }

UNCHECKED char* shared_start() { return __start_shared_memory; }
UNCHECKED long shared_size() { return __stop_shared_memory - __start_shared_memory; }
#endif
