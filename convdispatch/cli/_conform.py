"""Check backends against the oracle and the library's guarantees."""

from __future__ import annotations

import argparse
import json

from tqdm import tqdm

from .. import conformance


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="NAME", help="default: every available backend")
    add("--algorithm", metavar="NAME", help="default: every algorithm")
    add("-k", "--match", default="", metavar="WORDS", help="only cases whose id has all of these")
    add("--size", choices=conformance.SIZES, default="large", help="the largest cases to run")
    add(
        "--seed",
        type=_parse_count,
        default=0,
        help="for the data and the random problems; default: 0",
    )
    add(
        "--random",
        type=_parse_count,
        default=conformance.RANDOM_CASES,
        metavar="COUNT",
        help="how many random problems; default: %(default)s",
    )
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    targets = conformance.list_targets(args.backend, args.algorithm)
    cases = conformance.cases(args.seed, match=args.match, size=args.size, random=args.random)
    outcomes: list[conformance.Outcome] = []
    failure_count = 0
    with tqdm(cases, unit="case", mininterval=1) as progress:
        for case in progress:
            results = list(conformance.run_cases([case], targets))
            outcomes += results
            failure_count += sum(outcome.status == "failed" for outcome in results)
            progress.set_postfix_str(f"{case.feature}, {failure_count} failed", refresh=False)
    report = conformance.Report(tuple(outcomes), args.seed)
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)
    return 0 if report.ok else 1
