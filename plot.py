"""Draw every figure and table from run folders, or from the compact table of earlier ones (docs/reproducing.md).

    python plot.py docs/curves.csv runs/mine --out plots

A folder counts as one of our runs if it has that run's name and its settings. Any other is yours: it is drawn beside
the main methods of its world, and judged against them in compare.md and compare.tex.
A figure leaves out the runs that it does not get.
"""

from dataclasses import dataclass
from pathlib import Path

import tyro

import runlog
from reproduce import report


@dataclass
class Args:
    """Write figures/, results.md and curves.csv, and for runs of your own, compare.md and compare.tex."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """finished run folders, and any curves.csv"""
    out: Path = Path("plots")
    """the folder to write to"""
    pdf: bool = False
    """write each figure as a PDF too"""


def main(args: Args) -> None:
    report.write(args.runs, args.out.expanduser(), args.pdf)


if __name__ == "__main__":
    runlog.cli(main, Args)
