// Max pooling and its derivatives. `lanes` threads share a window, and find its argmax: the
// first NaN in row-major order, or else the first maximum.

#include "pooling.cu"

INLINE bool replaces_maximum(Value candidate, Value maximum) {
  return maximum == maximum && !(candidate <= maximum);
}

// Calls `use(output, argmax)` with the offsets in y and x, in one thread of each window.
template <class Use>
INLINE void find_argmax(const Element* __restrict__ x, const Geometry& g, int lanes, Use use) {
  Offset argmax = NO_OFFSET;
  Value maximum = {};
  for_each_in_window(g, lanes, [&](Offsets offsets) {
    const Value value = x[offsets.x];
    if (argmax == NO_OFFSET || replaces_maximum(value, maximum))
      argmax = offsets.x, maximum = value;
  });
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const Offset other = shuffle_xor(argmax, distance);
    const Offset first = other < argmax ? other : argmax, second = other < argmax ? argmax : other;
    argmax = second != NO_OFFSET && replaces_maximum(x[second], x[first]) ? second : first;
  }
  if (argmax != NO_OFFSET && threadIdx.x % lanes == 0) use(get_task_index(lanes), argmax);
}

// With x itself as `values`, this is max pooling.
extern "C" __global__ void gather_at_argmax(const Element* __restrict__ values,
                                            const Element* __restrict__ x, Element* __restrict__ y,
                                            const Geometry g, const int lanes) {
  find_argmax(x, g, lanes, [&](Index output, Offset argmax) { y[output] = values[argmax]; });
}

extern "C" __global__ void store_max_indices(const Element* __restrict__ x,
                                             Index* __restrict__ max_indices, const Geometry g,
                                             const int lanes) {
  find_argmax(x, g, lanes, [&](Index output, Offset argmax) { max_indices[output] = argmax; });
}

// Each input sums over the windows whose argmax it is, so no two threads write one element.
extern "C" __global__ void max_pool_grad(const Element* __restrict__ y,
                                         const Index* __restrict__ max_indices,
                                         Element* __restrict__ x, const Geometry g) {
  if (get_task_index() >= g.out_size) return;
  LongSum sum;
  for_each_window(g, [&](Offsets offsets) {
    if (max_indices[offsets.y] == get_task_index()) sum.add(y[offsets.y]);
  });
  x[get_task_index()] = sum.get_total();
}
