"""What turns the scripts into our published results (docs/reproducing.md). No training script needs this package.

experiments.py      every run, by experiment
jobs.py             carries them out, here or on Slurm; run_all.sh is its command
curves.py           reads each seed's scores from run folders or from curves.csv, and has their statistics
claims.py           the claims of the two papers, and the verdict on each
figures.py          the figures
compare.py          judges the user's own runs against ours
report.py           writes results.md, curves.csv and the figures; plot.py is its command
imputer_errors.py   compares the imputers outside of training; imputers.py is its command
table_errors.py     compares impute_table with scikit-learn's imputers
"""
