"""Run `asv continuous` from a base commit to HEAD, and fail on a regression that repeats."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

CONFIG = Path(".asv-compare.json")
WORSENED = 1  # asv's exit code; any other but 0 is an error.
CONFIRMING_ROUNDS = 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("--factor", required=True)
    parser.add_argument("--bench", default="")
    args = parser.parse_args()

    # Results of branches have a directory of their own, so that they never enter the history.
    config = json.loads(Path("asv.conf.json").read_text())
    CONFIG.write_text(json.dumps(config | {"results_dir": ".asv/compared"}))
    common = ["--factor", args.factor, args.base, "HEAD"]
    code, output = _run_continuous(f"--bench={args.bench}", *common)
    regressions = parse_regressions(output)
    if code != WORSENED or not regressions:
        return code

    # Among hundreds of short timings on a shared machine, a few are always outliers.
    print(f"Measuring the {len(regressions)} regressions again, in {CONFIRMING_ROUNDS} rounds.")
    selection = [f"--bench=^{re.escape(name)}$" for name in regressions]
    return _run_continuous(*selection, f"--attribute=rounds={CONFIRMING_ROUNDS}", *common)[0]


def parse_regressions(output: str) -> list[str]:
    """The benchmarks, with their parameters, that asv's table marks as worse or newly failing."""
    return re.findall(r"^\| [+!] .*\| (\S.*?) *\|$", output, re.MULTILINE)


def _run_continuous(*arguments: str) -> tuple[int, str]:
    """asv's exit code and output, which is also shown as it comes."""
    command = [sys.executable, "-u", "-m", "asv", "continuous", f"--config={CONFIG}"]
    command += ["--interleave-rounds", "--launch-method=forkserver", "--show-stderr", *arguments]
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            output += line
    return process.returncode, output


if __name__ == "__main__":
    sys.exit(main())
