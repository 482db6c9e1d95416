"""Checks and times drawn shapes, layouts, dtypes and options, which no one tuned to.

The floor is the least bytes at copy speed. The exit status is 1 if a draw is wrong or fails.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from harness import results
from harness.drawn.draws import SETS, Drawer
from harness.drawn.measure import bench_on, measure
from harness.drawn.summary import summary

MEGABYTES = {"cuda": 300, "cpu": 3}


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--draws", type=int, default=300)
    add("--device", choices=MEGABYTES, default="cuda")
    add("--set", choices=SETS, default="plain", help="wide has every operator and option")
    add("--megabytes", type=float, help=f"an input has 1 to 2 times this (default: {MEGABYTES})")
    add("--only", default="", metavar="TEXT", help="the draws whose names hold each of these words")
    add("--no-peers", action="store_true", help="don't time PyTorch")
    add("--listed", type=int, default=10, help="how many of the worst draws to print")
    add("--json", type=Path, default=Path("build/survey.json"), help="for every draw's row")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but there is no CUDA device: try --device cpu")
    if arguments.megabytes is None:
        arguments.megabytes = MEGABYTES[arguments.device]
    if not arguments.megabytes >= 0.001:
        parser.error(f"--megabytes is {arguments.megabytes}: expected 0.001 or more")
    drawer = Drawer(arguments.seed, arguments.megabytes * 1e6)
    draws = enumerate(SETS[arguments.set](drawer) for _ in range(arguments.draws))
    words = arguments.only.split()
    arguments.chosen = [(n, draw) for n, draw in draws if all(w in str(draw) for w in words)]
    if not arguments.chosen:
        parser.error(f"none of the {arguments.draws} draws matches --only {arguments.only!r}")
    return arguments


def main() -> int:
    arguments = parsed()
    bench = bench_on(arguments.device, arguments.megabytes * 1e6)
    run = {
        "copy_gb_s": round(bench.bytes_a_microsecond / 1e3),
        **{
            name: getattr(arguments, name)
            for name in ("device", "set", "seed", "megabytes", "only")
        },
    }
    outcomes = []
    for number, draw in arguments.chosen:
        torch.manual_seed(number)  # so that --only gives a draw the same values
        outcomes.append(measure(draw, bench, not arguments.no_peers))
    print(results.machine() | run)
    print(*summary(outcomes, arguments.listed), sep="\n")
    results.write(arguments.json, run, map(asdict, outcomes))
    return any(each.fault for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
