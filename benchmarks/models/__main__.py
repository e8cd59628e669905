"""`python -m benchmarks.models`: whole models against eager PyTorch in its better layout."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from benchmarks.reporting import describe_cpu, format_provenance, get_versions

from .measurement import TASKS, format_cells, format_report, measure_model
from .networks import NETWORKS

PEERS = {"onnxruntime": "ONNX Runtime", "compile": "torch.compile"}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("-m", "--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("-t", "--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("-p", "--peers", nargs="+", choices=PEERS, default=[], help="more columns")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds of each call")
    parser.add_argument("--json", type=Path, help="a file that gets each row as it finishes")
    arguments = parser.parse_args(argv)

    peers, rows = [PEERS[name] for name in arguments.peers], []
    implementations = ["convdispatch", *peers]
    for name in arguments.models:
        for row in measure_model(name, arguments.tasks, peers, arguments.rounds):
            rows.append(row)
            print(*format_cells(row, implementations), sep=" | ", file=sys.stderr, flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps([r._asdict() for r in rows], indent=1))
    versions = get_versions(["torch", "torchvision", *{"onnxruntime"} & set(arguments.peers)])
    provenance = format_provenance(" ".join([parser.prog, *argv]), describe_cpu(), versions)
    print(format_report(rows, implementations), provenance, sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
