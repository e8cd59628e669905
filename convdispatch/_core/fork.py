"""The lock that `fork` waits for.

A forked child has only the thread that forked, so a lock that another thread held, such as the
lock of a module being imported, is never released in it. Hold `fork_lock` around lazy imports and
other short sections that take such locks, and never while waiting for another thread.
"""

import os
import threading

fork_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock.release,
    )
