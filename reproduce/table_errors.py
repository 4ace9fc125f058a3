"""Compare gain.impute_table with scikit-learn's imputers, on complete tables from which a fifth of the cells is taken.

pip install scikit-learn && python -m reproduce.table_errors spambase.csv letter.csv
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro
from sklearn.experimental import enable_iterative_imputer  # noqa: F401  (it makes the next import possible)
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer

import gain


def main(tables: tyro.conf.Positional[tuple[Path, ...]], seed: int = 0) -> None:
    """Each table is a CSV file of numbers, with one header line."""
    methods: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "impute_table": gain.impute_table,
        "IterativeImputer": IterativeImputer(random_state=seed).fit_transform,
        "KNNImputer": KNNImputer().fit_transform,
        "column means": SimpleImputer().fit_transform,
    }
    print("| Table | Imputer | RMSE | CPU seconds |\n|---|---|---:|---:|")
    for path in tables:
        truth = np.loadtxt(path, delimiter=",", skiprows=1)
        truth = (truth - truth.min(0)) / np.ptp(truth, axis=0).clip(min=1e-12)  # every method gets the [0, 1] scale
        holes = np.random.default_rng(seed).random(truth.shape) < 0.2
        for name, fill in methods.items():
            start = time.process_time()
            filled = fill(np.where(holes, np.nan, truth))
            seconds = time.process_time() - start
            rmse = np.sqrt(np.mean((filled - truth)[holes] ** 2))
            print(f"| {path.stem} | {name} | {rmse:.4f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
