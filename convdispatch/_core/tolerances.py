"""The error bounds of the accuracy and locality guarantees, by the real dtype of the sums."""

import numpy as np

#: The bound on `norm(result - exact) / norm(exact)`, on standard normal data.
ACCURACY_TOLERANCES = {np.dtype(np.float32): 4e-6, np.dtype(np.float64): 1e-13}

#: The bound on one output's error, over `sum(abs(its kernel)) * max(abs(its window))`.
LOCALITY_TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-12}
