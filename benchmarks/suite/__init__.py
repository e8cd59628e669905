"""The asv benchmarks. They also run on earlier commits, so they import public names only."""

import sys
from pathlib import Path

# asv imports this directory alone, and the workload table lies above it. The repository goes last
# on the path, so that `convdispatch` is still the commit that asv installed.
sys.path.append(str(Path(__file__).resolve().parents[2]))
