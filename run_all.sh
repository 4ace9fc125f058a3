#!/usr/bin/env bash
# Reproduce both papers, then draw every figure and table (docs/reproducing.md). --help lists the options.
# The runs are in reproduce/experiments.py.
set -euo pipefail

project=$(CDPATH= cd -- "$(dirname "$0")" && pwd)
export OMP_NUM_THREADS=1 PYTHONPATH="$project${PYTHONPATH:+:$PYTHONPATH}"
# -P keeps Python from importing a file of the current folder in place of ours.
exec "${PYTHON:-python}" -P -m reproduce.jobs "$@"
