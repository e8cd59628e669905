"""The int64 records that Python writes and the interpreter reads, as word indices.

stage        task count, address of each task's first invocation index (and the end), address of
             the invocations
invocation   address of a program, then an offset in elements for each operand register
program      address of its prologue or 0, whether it prefetches, instructions, 0
instruction  address of a function pointer, argument count, (register, byte offset) per argument
"""

#: Instructions' arguments are relative to registers. An invocation offsets the operand registers.
A, B, OUT, BIAS, SHARED, INDEX, SCRATCH, FALLBACK_FLAG, CONSTANT = range(9)
OPERAND_COUNT, REGISTER_COUNT = INDEX + 1, CONSTANT + 1

STAGE_WORDS, INVOCATION_WORDS, PROGRAM_HEADER_WORDS = 3, 1 + OPERAND_COUNT, 2

#: The spacing of words that different threads write: 128 bytes, the largest common cache line.
LINE_WORDS = 16

# A job is one run of a schedule. It starts with its own address, so it is also the argument list
# of an entry point. Python writes the fields up to JOB_HEADER_WORDS, and zeroes the rest.
(
    JOB_ADDRESS,
    JOB_POOL,
    JOB_THREAD_COUNT,
    JOB_CALLER_ID,
    JOB_HANDLES_SIGNALS,
    JOB_SCRATCH,
    JOB_SCRATCH_STRIDE,
    JOB_STAGES,
    JOB_STAGE_COUNT,
    JOB_ITEM_SIZES,
    JOB_ARRAYS,
) = range(11)
JOB_HEADER_WORDS = JOB_ARRAYS + INDEX
#: The exception of a signal handler, which cancels the job; and the FALLBACK_FLAG register's word.
JOB_EXCEPTION, JOB_FALLBACK_FLAG, JOB_NEEDS_POOL = range(JOB_HEADER_WORDS, JOB_HEADER_WORDS + 3)
JOB_FLOAT_ENVIRONMENT = JOB_NEEDS_POOL + 1
JOB_NEXT_POLL_TIME, JOB_DONE_COUNT = 3 * LINE_WORDS, 4 * LINE_WORDS
#: A line per thread: the next task of its range, and whether a host's thread has taken its index.
JOB_THREADS = 5 * LINE_WORDS
THREAD_NEXT_TASK, THREAD_IS_TAKEN = range(2)

# The pool. Its generation is a job counter times GENERATION_STRIDE, plus that job's thread count.
MAX_THREADS = 1024
GENERATION_STRIDE = 2 * MAX_THREADS
POOL_GENERATION, POOL_JOB, POOL_SLEEP_LOCK = range(3)
POOL_OWNER, POOL_ACTIVE_COUNT = LINE_WORDS, 2 * LINE_WORDS
#: For each thread index, the identifier of the host's thread that last had it.
POOL_HOST_THREAD_IDS = 3 * LINE_WORDS
#: A line per worker, which starts with the argument list of its entry point.
POOL_WORKERS = POOL_HOST_THREAD_IDS + MAX_THREADS
WORKER_POOL, WORKER_INDEX, WORKER_LOCK, WORKER_IS_PARKED = range(4)
POOL_WORDS = POOL_WORKERS + MAX_THREADS * LINE_WORDS
