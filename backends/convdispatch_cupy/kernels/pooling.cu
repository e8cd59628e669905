// Window iteration for the pooling kernels. Planes are independent, and lie one after another.

#include "geometry.cu"

// Visits this thread's part of its task's window, where `lanes` threads share each output.
template <class Visit>
INLINE void for_each_in_window(const Geometry& g, int lanes, Visit visit) {
  Index plane = get_task_index(lanes);
  const Point output = g.pop_point(plane, &Axis::outputs);
  if (plane >= g.batch * g.groups) return;
  const Offsets start = {plane * g.x_channel};
  if (lanes == 1) return g.for_each_input(output, start, visit);
  for (Index flat_tap = threadIdx.x % lanes;; flat_tap += lanes) {
    Index overflow = flat_tap;
    const Point tap = g.pop_point(overflow, &Axis::taps);
    if (overflow) return;
    if (Offsets offsets = start; g.locate_product(offsets, output, tap)) visit(offsets);
  }
}

// Visits the outputs whose windows hold this thread's input.
template <class Visit>
INLINE void for_each_window(const Geometry& g, Visit visit) {
  Index plane = get_task_index();
  const Point input = g.pop_point(plane, &Axis::inputs);
  g.for_each_output(input, {0, plane * g.y_channel}, visit);
}
