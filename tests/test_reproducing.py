"""run_all.sh, and the statistics, table and figures that come out of it."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import claims
import curves
import ia_marl
import jobs
import plot
import runlog

ROOT = Path(__file__).parents[1]


def command(*flags):
    return {
        "args": ["bash", ROOT / "run_all.sh", *flags],
        "env": os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""},
        "text": True,
    }


def run_all(*flags):
    return subprocess.run(**command(*flags), capture_output=True, check=False)


@pytest.fixture
def listed(tmp_path):
    """The jobs that run_all.sh hands over."""
    (reader := tmp_path / "reader").write_text("#!/bin/sh\ncat\n")
    reader.chmod(0o755)
    return jobs.parse(subprocess.check_output(**command() | {"env": os.environ | {"PYTHON": str(reader)}}))


def test_the_list_has_one_command_for_each_name_and_is_all_that_the_figures_and_claims_read(listed):
    names = [job.name for job in listed if job.script != "play"]
    assert len(names) == len(set(names)) and all(plot.is_listed(name) for name in names)
    drawn = {run for _, panels in plot.learning_curves().values() for _, _, lines in panels for run in lines.values()}
    assert drawn <= set(names)
    random = np.random.default_rng(0)
    metrics = [
        *claims.NAVIGATION,
        "predator_return",
        "prey_return",
        "listener_ignoring_messages",
        "random_predators_vs_fixed_prey",
    ]
    metrics += [f"seconds_per_25000_steps/{part}" for part in ("sampling", "learning", "imputer_training", "imputing")]
    metrics += ["imputation_rmse_observation"]
    metrics += [f"tested{m}/{metric}" for m in (3, 7, 10, 15) for metric in claims.NAVIGATION]
    made_up = {
        name: curves.Result(
            "",
            {metric: random.normal(size=3) for metric in metrics},
            dict.fromkeys(("return", "global_step"), np.ones((3, 4))),
        )
        for name in names
    }
    assert "not run" not in claims.page(made_up, [], False).lower() and "not run" in claims.page({}, [], False)


def test_a_name_stands_for_its_flags(listed):
    by_name = {job.name: job for job in listed}
    tag = by_name["tag4_gain_p0.3_pre10000"].settings()
    assert (tag.env_id, tag.num_predators, tag.p_missing, tag.pretrain_episodes, tag.num_seeds) == ("tag", 4, 0.3, 10000, 10)
    assert [by_name[path.split("/")[0]].settings().critic for path in tag.against] == ["central", "local"]
    bursts = by_name["pairs1_residual_p0.4_every100_bursts5"].settings()
    assert (bursts.imputer, bursts.update_every, bursts.burst_length) == ("residual", 100, 5)
    team = by_name["target10_informarl"].settings()
    assert (team.env_id, team.num_agents, team.num_seeds) == ("target", 10, 5)


def test_a_failure_stops_nothing_and_a_second_call_skips_or_refuses(tmp_path):
    out = tmp_path / "my results $HOME"
    root, flags = out / "quick", ("--quick", "--only", "fig7", "--out", str(out))
    (root / "pairs1_gain_p0.1_pre10000").mkdir(parents=True)
    (blocker := root / "pairs1_gain_p0.1_pre10000" / "notes.txt").write_text("mine")
    first = run_all(*flags)
    assert first.returncode == 1 and "1 of 7 runs failed" in first.stderr and "not empty" in first.stderr, first.stderr
    assert first.stdout.startswith("7 of 7 runs to do") and blocker.read_text() == "mine"
    assert "smoke run" in (root / "results.md").read_text() and Image.open(root / "figures" / "fig7.png").width > 500
    assert ia_marl.load_agents(str(root / "tag3_fixedprey" / "policy.pt")).args.critic == "local"

    blocker.unlink()
    settings = root / "tag4_gain_p0.1_pre10000" / "args.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tau": 0.5}))  # as if its default had changed since
    untouched = (root / "tag3_gain_p0.1_pre10000" / "summary.json").stat().st_mtime_ns
    second = run_all(*flags)
    assert second.stdout.startswith("1 of 7 runs to do") and "--tau was 0.5, now 0.01" in second.stderr and second.returncode
    assert (root / "tag3_gain_p0.1_pre10000" / "summary.json").stat().st_mtime_ns == untouched
    table = curves.read((str(root / "curves.csv"),))
    assert "pairs1_gain_p0.1_pre10000" in table and "tag4_gain_p0.1_pre10000" not in table

    summary = json.loads((prey := root / "tag3_fixedprey" / "summary.json").read_text())
    prey.write_text(json.dumps(summary | {"eval": {"return": [0, 0]}}))  # as if it had been trained anew
    third = run_all("--quick", "--only", "paper_recipe", "--out", str(out))  # runs of other calls are checked too
    assert third.returncode == 0 and not any(
        "tag" in run and "gain" in run for run in curves.read((str(root / "curves.csv"),))
    )


def test_a_stopped_list_saves_its_runs_and_starts_no_others(tmp_path):
    with subprocess.Popen(**command("--only", "scalability", "--jobs", "1", "--out", str(tmp_path))) as process:
        log = tmp_path / "full" / "logs" / "target10_informarl.log"
        while process.poll() is None and not list(tmp_path.glob("full/*/events*")):
            time.sleep(0.1)
        time.sleep(1)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130 and "Stopped and saved" in log.read_text()
    assert [path.parent.name for path in tmp_path.glob("full/*/*.pt")] == ["target10_informarl"]


@pytest.mark.parametrize("flags, mention", [("--only fig9", "fig2"), ("--quik", "--quik"), ("--out", "needs a value")])
def test_a_bad_option_is_named(flags, mention):
    done = run_all(*flags.split())
    assert done.returncode == 2 and mention in done.stderr


@pytest.mark.skipif("TEST_SLURM" not in os.environ, reason="submits jobs; set TEST_SLURM=1 where a Slurm of your own runs")
def test_slurm_runs_the_list_and_resumes_a_requeued_job(tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    out = tmp_path / "my results"
    done = run_all("--slurm", "--quick", "--only", "fig7", "--out", str(out))
    assert done.returncode == 0 and done.stdout.count("Submitted") == 3, done.stderr
    wait_for((out / "quick" / "results.md").exists)
    assert len(curves.read((str(out / "quick" / "curves.csv"),))) == 7

    line, root = "long ia_marl.py --total-timesteps 100000 --eval-every 10000 --no-cuda\n", out / "one"
    call = [sys.executable, ROOT / "jobs.py", "--protocol", "one", "--out", out, "--slurm"]
    number = subprocess.run(call, input=line, text=True, capture_output=True, check=True).stdout.split("job ")[1].split(":")[0]
    log = root / "logs" / "long.log"
    wait_for(lambda: log.exists() and "global_step=10000 " in log.read_text())
    subprocess.run(["scontrol", "requeue", f"{number}_0"], check=True)  # what pre-emption does
    wait_for((root / "results.md").exists)
    assert "Stopped and saved" in log.read_text() and "Resuming" in log.read_text()
    assert curves.read_folder(root / "long").curves["global_step"].tolist() == [list(range(10000, 100001, 10000))]


def test_intervals_and_verdicts_are_students_and_welchs():
    random = np.random.default_rng(0)
    a, b = random.normal(1, 1, 10), random.normal(0, 3, 4)
    (mean, half), expected = curves.interval(a), stats.ttest_1samp(a, 0).confidence_interval()
    assert (mean - half, mean + half) == pytest.approx(tuple(expected))
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    margins = low - 0.01, low + 0.01, high - 0.01, high + 0.01
    assert [curves.verdict(a, b, m) for m in margins] == ["reproduced", "undecided", "undecided", "not reproduced"]
    assert curves.verdict(a[:1], b, -100) == "undecided" and math.isnan(curves.interval(a[:1])[1])


def test_the_interval_of_kept_covers_the_truth_19_times_in_20():
    random = np.random.default_rng(0)
    draws = [curves.kept(random.normal(-8, 1, 10), random.normal(-6, 1.5, 10), -14) for _ in range(1000)]
    assert 0.93 < np.mean([abs(share - 0.75) < half for share, half in draws]) < 0.97


@pytest.mark.parametrize(
    "ours, verdicts", [(-6.9, ["reproduced", "not reproduced"]), (-7.1, ["not reproduced", "reproduced"])]
)
def test_matching_is_within_a_tenth_of_the_lossless_gain(ours, verdicts):
    """The paper has GAIN match MADDPG at p = 0.1, and trail it at 0.4."""
    noise = np.array([-0.01, 0, 0.01])
    results = {
        f"pairs1_{name}": curves.Result("pairs1", {"return": x + noise, "listener_ignoring_messages": -16 + noise}, {})
        for name, x in (("gain_p0.1", ours), ("gain_p0.4", ours), ("maddpg", -6))
    }
    said = [row[-1] for row in claims.ia_marl_claims(results) if row[-1] != "not run"]
    assert said == verdicts


def test_fig7_compares_the_two_halves_of_the_time_and_their_growth():
    parts = [f"seconds_per_25000_steps/{part}" for part in ("sampling", "learning", "imputer_training", "imputing")]
    times = {"pairs1": [[1], [1], [2], [1]], "tag4": [[2], [6], [5], [1]]}
    results = {f"{w}_gain_p0.1_pre10000": curves.Result(w, dict(zip(parts, x, strict=True)), {}) for w, x in times.items()}
    assert [row[1:] for row in claims.timing_claims(results)] == [
        ["2.00 s", "3.00 s", "not reproduced in one timing"],
        ["", "", "not run"],
        ["8.00 s", "6.00 s", "reproduced in one timing"],
        ["4.00 times", "2.00 times", "reproduced in one timing"],
    ]


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "_my $x^$ method"
    tiny = {"total_timesteps": 1000, "eval_every": 500, "learning_starts": 0, "batch_size": 8, "pretrain_episodes": 20}
    ia_marl.train(ia_marl.Args(run_dir=str(folder), num_seeds=3, p_missing=0.2, eval_episodes=100, **tiny))
    return folder


def test_a_run_is_read_seed_by_seed_and_survives_the_table(mine, tmp_path):
    result, rows = curves.read_folder(mine), runlog.load_checkpoint(mine)["rows"]
    assert result.curves["return"][2].tolist() == [r["eval/return"] for r in rows if (r["phase"], r["seed"]) == ("train", 2)]
    curves.write_table({"a": result}, tmp_path / "curves.csv")
    text = (tmp_path / "curves.csv").read_text()
    (tmp_path / "curves.csv").write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")  # as a spreadsheet saves it
    again = curves.read((str(tmp_path / "curves.csv"),))["a"]
    for before, after in (result.final, again.final), (result.curves, again.curves):
        assert before.keys() == after.keys() and all(after[k] == pytest.approx(x, rel=1e-3) for k, x in before.items())


def test_your_run_is_drawn_beside_ours_and_the_docs_are_what_the_table_gives(mine, tmp_path):
    plot.main(plot.Args((str(ROOT / "docs" / "curves.csv"), str(mine)), tmp_path))
    assert (tmp_path / "results.md").read_text().startswith((ROOT / "docs" / "results.md").read_text())
    figure = plot.overlays(curves.read((str(tmp_path / "curves.csv"),)))["yours_pairs1"]
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels[0] == "MADDPG (10)" and any("method (3)" in label for label in labels)
    assert (ROOT / "docs" / "curves.csv").stat().st_size < 2e6


def test_plot_refuses_what_would_mislead_or_be_lost(mine, tmp_path):
    def refuses(mention, *paths):
        pytest.raises(runlog.UserError, plot.main, plot.Args(tuple(map(str, paths)), tmp_path)).match(mention)

    twin = shutil.copytree(mine, tmp_path / "elsewhere" / mine.name)
    refuses("one name", mine, twin)
    refuses("damaged", twin / "metrics.csv")
    refuses("Rename it", shutil.copytree(mine, tmp_path / "pairs2_maddpg"))
    (twin / "summary.json").unlink()
    refuses("not a finished run", twin)
    shutil.copy(ROOT / "docs" / "curves.csv", tmp_path)
    refuses("holds other runs", mine)
    (tmp_path / "results.md").write_text("my notes")
    refuses("not written by plot.py", mine)
