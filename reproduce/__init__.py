"""What turns the scripts into our published results (docs/reproducing.md). No training script needs this package.

jobs.py             carries out the runs that run_all.sh lists, here or on Slurm
curves.py           reads each seed's scores from run folders or from curves.csv, and has their statistics
claims.py           the claims of the two papers, and the verdict on each
figures.py          the figures
report.py           writes results.md, curves.csv and the figures; plot.py is its command
imputer_errors.py   compares the imputers outside of training; imputers.py is its command
"""
