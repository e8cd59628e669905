// Runs a CUDA grid on one CPU thread, block after block. A block's threads are fibers, which run
// until they meet at a barrier or a shuffle.
//
// Kernels are compiled with g++'s sanitizer instrumentation but linked against this file, so that
// every load, store, array index and signed overflow is checked here, by the rules of a GPU.

#define SCHEDULER
#include "device.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <vector>

struct Buffer {
  char* start;
  long size, item_size, writable, allows_rewrites;
};

struct Launch {
  void (*call)(void**);
  void** values;
  Buffer* buffers;
  long buffer_count;
  char* shared;
  long shared_size;
  Dim3 grid, block;
  int reverse_order;
};

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK = 64 << 10, SEVERAL = -1;

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
  jmp_buf context;
  bool started;
  State state;
  int barrier_line, distance;
  unsigned long long sent, received;
};

// The last accesses to four bytes of shared memory. Time counts barriers and blocks.
struct History {
  long written, read;
  int writer, reader;
};

alignas(64) char stacks[MAX_THREADS][STACK];
Fiber fibers[MAX_THREADS];
jmp_buf scheduler, failure;
const Launch* launch;
Dim3 block;
int thread;
long now, block_start;
std::vector<History> histories;
std::vector<std::vector<bool>> written;
char message[400];

[[noreturn]] void fail(const char* format, ...) {
  int length = snprintf(message, sizeof message, "block %u, thread %d: ", block.x, thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof message - length, format, arguments);
  va_end(arguments);
  _longjmp(failure, 1);
}

void pause(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    launch->call(launch->values);
    pause(DONE);
  }
}

// Fibers outlive a launch, because to make one costs system calls and to resume one does not.
__attribute__((noinline)) void resume() {
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].context, 1);
  fibers[thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

int count(int first, int stop, State state) {
  int total = 0;
  for (int i = first; i < stop; ++i) total += fibers[i].state == state;
  return total;
}

bool exchange_shuffles(int threads) {
  bool any = false;
  for (int first = 0; first < threads; first += WARP) {
    const int waiting = count(first, first + WARP < threads ? first + WARP : threads, AT_SHUFFLE);
    if (waiting == 0) continue;
    if (waiting < WARP) thread = first, fail("only %d lanes of a warp reach a shuffle", waiting);
    unsigned votes = 0;
    for (int lane = 0; lane < WARP; ++lane) votes |= unsigned(fibers[first + lane].sent) << lane;
    for (int lane = 0; lane < WARP; ++lane) {
      Fiber& fiber = fibers[first + lane];
      fiber.received =
          fiber.distance == BALLOT ? votes : fibers[first + (lane ^ fiber.distance)].sent;
      fiber.state = READY;
    }
    any = true;
  }
  return any;
}

void run_block() {
  const int threads = launch->block.x * launch->block.y * launch->block.z;
  block_start = ++now;
  if (launch->shared_size) memset(launch->shared, 0xff, launch->shared_size);
  for (int i = 0; i < threads; ++i) fibers[i].state = READY;
  for (;;) {
    for (int i = 0; i < threads; ++i) {
      thread = launch->reverse_order ? threads - 1 - i : i;
      if (fibers[thread].state == READY) resume();
    }
    if (exchange_shuffles(threads)) continue;
    if (count(0, threads, DONE) == threads) return;
    for (thread = 0; thread < threads; ++thread) {
      if (fibers[thread].state == DONE || fibers[thread].barrier_line != fibers[0].barrier_line)
        fail("the threads of a block do not all reach the same barrier");
      fibers[thread].state = READY;
    }
    ++now;
  }
}

void check_shared_access(long offset, long size, bool writing) {
  for (long word = offset / 4; word * 4 < offset + size; ++word) {
    History& last = histories[word];
    if ((last.written == now && last.writer != thread) ||
        (writing && last.read == now && last.reader != thread))
      fail("a race on byte %ld of shared memory: a barrier is missing", word * 4);
    if (writing) {
      last.written = now, last.writer = thread;
    } else {
      if (last.written < block_start) fail("byte %ld of shared memory is read unset", word * 4);
      last.reader = last.read == now && last.reader != thread ? SEVERAL : thread;
      last.read = now;
    }
  }
}

bool contains(const char* start, long length, const char* address, long size) {
  return address >= start && address + size <= start + length;
}

__attribute__((noinline)) void check_memory_access(const char* address, long size, bool writing) {
  if (contains(launch->shared, launch->shared_size, address, size))
    return check_shared_access(address - launch->shared, size, writing);
  for (int i = 0; i < launch->buffer_count; ++i) {
    const Buffer& buffer = launch->buffers[i];
    if (!contains(buffer.start, buffer.size, address, size)) continue;
    if (!writing) return;
    if (!buffer.writable) fail("a write to an input");
    if (buffer.allows_rewrites) return;
    const long offset = address - buffer.start;
    if (offset % buffer.item_size) return;  // the second half of a complex number
    auto was_written = written[i][offset / buffer.item_size];
    if (was_written) fail("element %ld of a result is written twice", offset / buffer.item_size);
    was_written = true;
    return;
  }
  fail("a %s of %ld bytes out of bounds", writing ? "write" : "read", size);
}

inline void check_access(const char* address, long size, bool writing) {
  if (size_t(address - stacks[thread]) >= STACK && launch) check_memory_access(address, size, writing);
}

Dim3 unflatten(unsigned long flat, Dim3 size) {
  if (flat < size.x) return {unsigned(flat), 0, 0};
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y),
          unsigned(flat / size.x / size.y)};
}

void run_grid() {
  const long blocks = long(launch->grid.x) * launch->grid.y * launch->grid.z;
  for (long i = 0; i < blocks; ++i) {
    block = unflatten(launch->reverse_order ? blocks - 1 - i : i, launch->grid);
    run_block();
  }
}

}  // namespace

extern "C" {

// Returns what went wrong, or null.
const char* run(const Launch* request) {
  launch = request;
  histories.assign(launch->shared_size / 4 + 1, {});
  written.clear();
  for (const Buffer* b = launch->buffers; b < launch->buffers + launch->buffer_count; ++b)
    written.emplace_back(b->writable ? b->size / b->item_size : 0);
  message[0] = 0;
  if (!_setjmp(failure)) run_grid();
  else for (Fiber& fiber : fibers) fiber.started = false;
  launch = nullptr;
  return message[0] ? message : nullptr;
}

Dim3 emulated_thread() { return unflatten(thread, launch->block); }
Dim3 emulated_block() { return block; }
Dim3 emulated_block_size() { return launch->block; }

void emulated_barrier(int line) {
  fibers[thread].barrier_line = line;
  pause(AT_BARRIER);
}

unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int distance) {
  if (mask != 0xffffffff || distance < BALLOT || distance >= WARP) fail("an unsupported shuffle");
  fibers[thread].sent = bits, fibers[thread].distance = distance;
  pause(AT_SHUFFLE);
  return fibers[thread].received;
}

#define ON_ACCESS(size)                                                  \
  void __tsan_read##size(char* address) { check_access(address, size, false); } \
  void __tsan_write##size(char* address) { check_access(address, size, true); }
ON_ACCESS(1) ON_ACCESS(2) ON_ACCESS(4) ON_ACCESS(8) ON_ACCESS(16)
void __tsan_read_range(char* address, long size) { check_access(address, size, false); }
void __tsan_write_range(char* address, long size) { check_access(address, size, true); }
void __tsan_init() {}

struct SourceLine {
  const char* file;
  unsigned line;
};

#define ON_ERROR(name, what) \
  void __ubsan_handle_##name##_abort(SourceLine* at) { fail(what " at %s:%u", at->file, at->line); }
ON_ERROR(add_overflow, "signed overflow") ON_ERROR(sub_overflow, "signed overflow")
ON_ERROR(mul_overflow, "signed overflow") ON_ERROR(negate_overflow, "signed overflow")
ON_ERROR(divrem_overflow, "division by zero") ON_ERROR(out_of_bounds, "an index out of bounds")
}
