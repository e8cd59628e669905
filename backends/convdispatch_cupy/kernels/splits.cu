// The reduction pass of split-K: adds `count` partial results, always in the same order.

#include "numbers.cu"

extern "C" __global__ void add_splits(const Value* __restrict__ partials, Element* __restrict__ out,
                                      const int* condition, const Index size, const Index count,
                                      const int lanes) {
  if (is_skipped(condition)) return;
  const Index element = get_task_index(lanes);
  const int lane = threadIdx.x % lanes;
  LongSum sum;
  if (element < size)
#pragma unroll 8
    for (Index split = lane; split < count; split += lanes)
      sum.add(partials[split * size + element]);
  const Value total = sum_over_lanes(sum.get_total(), lanes);
  if (element < size && lane == 0) out[element] = total;
}
