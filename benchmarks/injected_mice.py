"""Accuracy, false alarms and interval coverage of `map-pgan` in simulated injected mice.

    python benchmarks/injected_mice.py [--mice 200] [--first-seed 2000] [--weights FILE]

Each mouse is scanned on `sim-torso`, with 6 projections at 3 heights. Every second one has no tumour.
"""

import argparse
from pathlib import Path

from tomoscope.workflows.evaluate.mice import evaluate_mice


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mice", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--weights", type=Path)
    args = parser.parse_args()
    (row,) = evaluate_mice(None, args.mice, args.first_seed, args.weights, methods=["map-pgan"])
    for name, value in row.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
