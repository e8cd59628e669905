import sys

from .command import main
from .cpu import ALGORITHM_CHOICE, CPU, VARIANT_COST

program, argv = "python -m benchmarks.scoreboard", sys.argv[1:]
for benchmark in (ALGORITHM_CHOICE, VARIANT_COST):
    if argv[:1] == [benchmark.name]:
        raise SystemExit(main(benchmark, f"{program} {benchmark.name}", argv[1:]))
raise SystemExit(main(CPU, program))
