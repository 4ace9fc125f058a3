"""run_all.sh, and the statistics, tables and figures that come out of it."""

import contextlib
import errno
import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import ia_marl
import plot
import runlog
from reproduce import claims, curves, figures, jobs, report

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "docs" / "curves.csv"
TIMES = [f"seconds_per_25000_steps/{part}" for part in ("sampling", "learning", "imputer_training", "imputing")]


def run_all(*flags, python=sys.executable, cwd=None, **variables):
    environment = os.environ | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""} | variables
    return subprocess.run(["bash", ROOT / "run_all.sh", *flags], env=environment, cwd=cwd, text=True, capture_output=True)


def executable(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def listing(tmp_path):
    """What run_all.sh, given some flags, hands over to reproduce/jobs.py."""
    reader = executable(tmp_path / "reader", "cat")
    return lambda *flags: run_all(*flags, python=reader).stdout


@pytest.fixture
def carry_out(monkeypatch):
    """Run reproduce/jobs.py on a list, and return what it printed and its exit message. Here torch is imported already."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def call(text, root, **options):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                jobs.main(jobs.Args(root.name, root.parent, **options))
            except SystemExit as stop:
                return printed.getvalue(), stop.code
        return printed.getvalue(), None

    return call


def test_the_list_has_one_command_for_each_name_and_is_all_that_the_figures_and_claims_read(listing):
    names = [job.name for job in jobs.parse(listing()) if job.script != "play"]
    assert len(names) == len(set(names))
    assert all(report.is_listed(name) for name in names)
    for panels in figures.learning_curves().values():
        for panel in panels:
            assert set(panel.runs.values()) <= set(names)

    metrics = [*report.NAVIGATION, *TIMES, "predator_return", "prey_return", "imputation_rmse_observation"]
    metrics += ["listener_ignoring_messages", "random_predators_vs_fixed_prey"]
    metrics += [f"tested{size}/{metric}" for size in (3, 7, 10, 15) for metric in (*report.NAVIGATION, "settled_rate")]
    random = np.random.default_rng(0)
    made_up = {}
    for name in names:
        final = {metric: random.normal(size=3) for metric in metrics}
        made_up[name] = curves.Result(name.split("_")[0], final, {"return": np.ones((3, 4)), "global_step": np.ones((1, 4))})
    assert "not run" not in report.page(made_up, [], False).lower()
    assert "not run" in report.page({}, [], False)


def test_a_name_stands_for_its_flags(listing):
    by_name = {job.name: job for job in jobs.parse(listing())}
    tag = by_name["tag4_gain_p0.3_pre10000"].settings()
    assert (tag.env_id, tag.num_predators, tag.p_missing, tag.pretrain_episodes, tag.num_seeds) == ("tag", 4, 0.3, 10000, 10)
    assert [by_name[path.split("/")[0]].settings().critic for path in tag.against] == ["central", "local"]
    swept = by_name["pairs1_residual_p0.4_every100"].settings()
    assert (swept.imputer, swept.update_every) == ("residual", 100)
    heavy = by_name["pairs3_heavy_drop_p0.5"].settings()
    assert (heavy.num_pairs, heavy.update_rule, heavy.p_missing, heavy.total_timesteps) == (3, "drop", 0.5, 600_000)
    pretraining = [
        by_name[f"pairs1_{x}"].settings().pretrain_episodes for x in ("gain_p0.4", "gain_p0.4_pre0", "heavy_gain_p0.4")
    ]
    assert pretraining == [4000, 0, None]
    assert all("--total-timesteps" in job.flags for job in by_name.values() if job.script == "ia_marl")
    team = by_name["target10_informarl"].settings()
    assert (team.env_id, team.num_agents, team.num_seeds) == ("target", 10, 5)


def test_a_failure_stops_nothing_and_a_second_call_skips_or_refuses(listing, carry_out, tmp_path, monkeypatch):
    root = tmp_path / "my results $HOME" / "quick"
    pair, tag = "pairs1_gain_p0.1_pre10000", "tag3_gain_p0.1_pre10000"
    lines = listing("--quick", "--only", "fig7").split("\n\n")[0].splitlines()
    text = "\n".join(line for line in lines if not line.startswith("tag4"))  # these two runs, and tag's opponents

    def plotted():
        return curves.read([root / "curves.csv"]).keys()

    (root / pair).mkdir(parents=True)
    blocker = root / pair / "notes.txt"
    blocker.write_text("mine")
    printed, failure = carry_out(text, root)
    assert printed.startswith("4 of 4 runs to do")
    assert "1 of 4 runs failed" in failure and "not empty" in failure
    assert blocker.read_text() == "mine"
    assert "smoke run" in (root / "results.md").read_text()
    assert Image.open(root / "figures" / "fig7.png").width > 500
    assert ia_marl.load_agents(str(root / "tag3_fixedprey" / "policy.pt")).args.critic == "local"

    monkeypatch.setattr(figures, "draw_all", lambda results, yours: {})  # once is enough
    blocker.unlink()
    settings_file = root / tag / "args.json"
    settings = settings_file.read_text()
    settings_file.write_text(json.dumps(json.loads(settings) | {"tau": 0.5}))  # as if its default had changed since
    summary_file = root / "tag3_fixedprey" / "summary.json"
    written_at = summary_file.stat().st_mtime_ns
    printed, failure = carry_out(text, root)
    assert printed.startswith("1 of 4 runs to do") and "--tau was 0.5, now" in failure
    assert summary_file.stat().st_mtime_ns == written_at
    assert pair in plotted() and tag not in plotted()

    settings_file.write_text(settings)
    assert jobs.states(jobs.parse(text), root)[tag] == jobs.DONE
    summary = json.loads(summary_file.read_text())
    summary_file.write_text(
        json.dumps(summary | {"eval": summary["eval"] | {"return": [0, 0]}})
    )  # as if it had been trained anew
    printed, failure = carry_out(f"{lines[0]}\n\n{text}", root)  # runs of other calls are checked too
    assert failure is None
    assert "tag3_fixedpredators" in plotted() and tag not in plotted()


def test_a_stopped_list_saves_its_runs_and_starts_no_others(carry_out, tmp_path):
    command = "ia_marl.py --eval-every 500 --eval-episodes 5 --total-timesteps"
    log = tmp_path / "logs" / "longest.log"
    ended = threading.Event()

    def stop_once_training():
        while not ended.wait(0.02):
            if log.exists() and "global_step=" in log.read_text():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=stop_once_training).start()
    try:
        _, status = carry_out(f"other {command} 100000\nlongest {command} 200000", tmp_path, jobs=1)
    finally:
        ended.set()
    assert status == 130 and "Stopped and saved" in log.read_text()
    assert (tmp_path / "longest" / "checkpoint.pt").exists() and not (tmp_path / "other").exists()


def test_run_all_works_from_any_folder_and_each_slurm_job_waits_for_the_one_before(tmp_path):
    (tmp_path / "envs.py").write_text("raise ImportError('the file of a user must not take the place of ours')")
    executable(tmp_path / "sbatch", 'echo "$@" >> calls; cat > script; echo "$(($(wc -l < calls)));cluster"')
    done = run_all("--slurm", "--only", "fig7", cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.stdout.startswith(f"7 of 7 runs to do, in {tmp_path / 'runs/all/full'}"), done.stderr
    opponents_first, then_tag, then_report = (tmp_path / "calls").read_text().splitlines()
    assert opponents_first.count(",") == 4 and "--dependency" not in opponents_first
    assert then_tag.count(",") == 1 and then_tag.endswith("afterany:1")
    assert "--array" not in then_report and then_report.endswith("afterany:2")


@pytest.mark.parametrize("flags, mention", [("--only fig9", "fig2"), ("--quik", "--quik"), ("--out", "needs a value")])
def test_a_bad_option_is_named(flags, mention):
    done = run_all(*flags.split())
    assert done.returncode == 2 and mention in done.stderr


@pytest.mark.skipif("TEST_SLURM" not in os.environ, reason="submits jobs; set TEST_SLURM=1 where a Slurm of your own runs")
def test_slurm_runs_the_list_and_resumes_a_requeued_job(carry_out, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    out = tmp_path / "my results"
    done = run_all("--slurm", "--quick", "--only", "fig7", "--out", str(out))
    assert done.returncode == 0 and done.stdout.count("Submitted") == 3, done.stderr
    wait_for((out / "quick" / "results.md").exists)
    assert len(curves.read([out / "quick" / "curves.csv"])) == 7

    root = out / "one"
    printed, _ = carry_out("long ia_marl.py --total-timesteps 100000 --eval-every 10000 --no-cuda\n", root, slurm=True)
    number = printed.split("job ")[1].split(":")[0]
    log = root / "logs" / "long.log"
    wait_for(lambda: log.exists() and "global_step=10000 " in log.read_text())
    subprocess.run(["scontrol", "requeue", f"{number}_0"], check=True)  # what pre-emption does
    wait_for((root / "results.md").exists)
    assert "Stopped and saved" in log.read_text() and "Resuming" in log.read_text()
    assert curves.read_folder(root / "long").curves["global_step"].tolist() == [list(range(10000, 100001, 10000))]


def test_intervals_and_verdicts_are_students_and_welchs():
    random = np.random.default_rng(0)
    a, b = random.normal(1, 1, 10), random.normal(0, 3, 4)
    mean, half = curves.interval(a)
    assert (mean - half, mean + half) == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval()))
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
    assert [claim.verdict for claim in claims.ia_marl_claims(results) if claim.verdict != "not run"] == verdicts


def test_heavy_loss_sets_each_method_against_the_lossless_run_of_its_own_world():
    scores = {"pairs1_heavy_maddpg": -6, "pairs1_heavy_residual_p0.8": -7, "pairs1_heavy_drop_p0.8": -11}
    scores |= {"pairs2_heavy_maddpg": -8, "pairs2_heavy_residual_p0.7": -10, "pairs3_heavy_drop_p0.5": -9}
    results = {}
    for run, score in scores.items():
        final = {"return": np.array([score]), "listener_ignoring_messages": np.array([-16])}
        results[run] = curves.Result(run[:6], final, {"return": np.ones((1, 2)), "global_step": np.ones((1, 2))})
    assert report.heavy_loss_table(results).splitlines()[::3] == [
        "| World | p | Seeds | MADDPG, no loss | Floor | `residual` | `drop` |",
        "| Speaker-listener, 2 pairs | 0.7 | 1 | -8.0 | -16.0 | 75% |  |",
    ]
    assert "| 0.8 | 1 | -6.0 | -16.0 | 90% | 50% |" in report.heavy_loss_table(results)
    assert [len(axes.lines) for axes in figures.draw_all(results, [])["heavy_loss"].axes] == [4, 3]  # with the floor


def test_fig7_compares_the_two_halves_of_the_time_and_their_growth():
    times = {"pairs1": [[1], [1], [2], [1]], "tag4": [[2], [6], [5], [1]]}
    results = {f"{w}_gain_p0.1_pre10000": curves.Result(w, dict(zip(TIMES, x, strict=True)), {}) for w, x in times.items()}
    assert [claim[1:] for claim in claims.timing_claims(results)] == [
        ("2.00 s", "3.00 s", "not reproduced in one timing"),
        ("", "", "not run"),
        ("8.00 s", "6.00 s", "reproduced in one timing"),
        ("4.00 times", "2.00 times", "reproduced in one timing"),
    ]


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "_my $x^$ method"
    tiny = {"total_timesteps": 1000, "eval_every": 500, "learning_starts": 0, "batch_size": 8, "pretrain_episodes": 20}
    ia_marl.train(ia_marl.Args(run_dir=str(folder), num_seeds=3, p_missing=0.2, eval_episodes=100, **tiny))
    return folder


def test_a_run_is_read_seed_by_seed_and_survives_the_table(mine, tmp_path):
    result = curves.read_folder(mine)
    rows = runlog.load_checkpoint(mine)["rows"]
    assert result.curves["return"][2].tolist() == [r["eval/return"] for r in rows if (r["phase"], r["seed"]) == ("train", 2)]
    table = tmp_path / "curves.csv"
    table.write_text(curves.as_table({"a": result}) + "\n", encoding="utf-8-sig", newline="\r\n")  # as a spreadsheet saves it
    again = curves.read([table])["a"]
    for before, after in (result.final, again.final), (result.curves, again.curves):
        assert before.keys() == after.keys()
        assert all(after[metric] == pytest.approx(x, rel=1e-3) for metric, x in before.items())


def test_your_run_is_drawn_beside_ours_and_the_docs_are_what_the_table_gives(mine, tmp_path, monkeypatch):
    saved = {}
    with monkeypatch.context() as patch:  # rendering every figure would take seconds
        patch.setattr(figures.Figure, "savefig", lambda figure, path, dpi: saved.update({path.name: figure}))
        plot.main(plot.Args((str(PUBLISHED), str(mine)), tmp_path))
    assert (tmp_path / "results.md").read_text().startswith((ROOT / "docs" / "results.md").read_text())
    yours = saved.pop("yours_pairs1.png")
    assert saved.keys() == {path.name for path in (ROOT / "docs" / "figures").iterdir()}
    yours.savefig(io.BytesIO())  # this fails if the folder's name is read as a formula
    labels = [text.get_text() for text in yours.axes[0].get_legend().get_texts()]
    assert labels[0] == "MADDPG (10)" and any("method (3)" in label for label in labels)
    assert PUBLISHED.stat().st_size < 2e6


def test_the_page_says_which_runs_were_made_before_recipes(mine, tmp_path):
    folder = shutil.copytree(mine, tmp_path / "old")
    settings = json.loads((folder / "args.json").read_text())
    del settings["recipe"], settings["starts"]
    (folder / "args.json").write_text(json.dumps(settings | {"format_version": 1}))
    old, new = curves.read_folder(folder), curves.read_folder(mine)
    ia_marl.train(ia_marl.Args(run_dir=str(folder), resume=True, recipe="tuned"))  # this rewrites it in today's format
    assert curves.HAS_RECIPE not in curves.read_folder(folder).final
    assert report.settings_note({"pairs1_maddpg": new, "yours": old}) == ""
    note = report.settings_note({"pairs1_maddpg": old, "pairs1_heavy_maddpg": new})
    assert "earlier settings" in note and "mixed" not in note
    assert "have a recipe: `pairs1_ddpg`." in report.settings_note({"pairs1_maddpg": old, "pairs1_ddpg": new})


def test_a_full_disk_leaves_the_table_that_was_also_the_input(mine, tmp_path, monkeypatch):
    def full_disk(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    table = tmp_path / "curves.csv"
    before = curves.as_table({"earlier": curves.read_folder(mine)})
    table.write_text(before)
    monkeypatch.setattr(figures, "draw_all", lambda results, yours: {})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(runlog.UserError, match="No space left") as refusal:
        report.write([table, mine], tmp_path)
    assert "--resume" not in str(refusal.value)
    assert table.read_text() == before


def test_plot_refuses_what_would_mislead_or_be_lost(mine, tmp_path):
    def refuses(mention, *paths):
        with pytest.raises(runlog.UserError, match=mention):
            report.write(paths, tmp_path)

    twin = shutil.copytree(mine, tmp_path / "elsewhere" / mine.name)
    refuses("one name", mine, twin)
    refuses("damaged", twin / "metrics.csv")
    refuses("Rename it", shutil.copytree(mine, tmp_path / "pairs2_maddpg"))
    (twin / "summary.json").unlink()
    refuses("not a finished run", twin)
    shutil.copy(PUBLISHED, tmp_path)
    refuses("holds other runs", mine)
    (tmp_path / "results.md").write_text("my notes")
    refuses("not written by plot.py", mine)


TABLE = ["run,world,metric,seed,final,curve", "a,w,global_step,0,,1 2", "a,w,return,0,5,3 4", "a,w,return,1,8,6 7"]


def read_lines(lines, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(lines))
    return curves.read([tmp_path / "t.csv"])


def test_a_table_reads_the_same_in_any_order_case_and_separator(tmp_path):
    reordered = [";".join(line.split(",")[::-1]) for line in (TABLE[0].upper(), *TABLE[:0:-1])]
    for lines in TABLE, reordered, ["", *(line.replace(",", "\t") for line in TABLE)]:
        result = read_lines(lines, tmp_path)["a"]
        assert result.final["return"].tolist() == [5, 8] and result.curves["return"].tolist() == [[3, 4], [6, 7]]
    text = curves.as_table({"=1+1": result, "'=2": result})
    assert not any(line.startswith("=") for line in text.splitlines())
    assert read_lines([text], tmp_path).keys() == {"=1+1", "'=2"}


@pytest.mark.parametrize(
    "row, message",
    [
        ("a,w,return,2,,1 1", "line 5 lacks a final score"),
        ("a,w,return,1,8,6 7", "line 5 repeats .* line 4"),
        ("a,v,return,2,8,6 7", "line 5 puts a in v"),
        ("a,w,return,2,nan,6 7", "line 5 has the score nan"),
        ("a,w,return,2,8,5,6 7", "line 5 has more cells"),
        ("a,w,prey_return,1,8,6 7", r"prey_return for \[1\]"),
    ],
)
def test_an_ambiguous_row_is_named(row, message, tmp_path):
    with pytest.raises(runlog.UserError, match=message):
        read_lines([*TABLE, row], tmp_path)


def test_a_sorted_log_gives_the_same_curves_and_names_never_collide(mine, tmp_path):
    header, *rows = (mine / "metrics.csv").read_text().splitlines()
    (tmp_path / "log.csv").write_text("\n".join([header, *rows[::-1]]))
    result = curves.read_folder(mine)
    np.testing.assert_equal(curves.read_curves(tmp_path / "log.csv", 3), result.curves)

    results = {"pairs1_maddpg": result, "MADDPG": result, "b": result._replace(world="x.y"), "c": result._replace(world="x-y")}
    drawn = figures.draw_all(results, ["MADDPG", "b", "c"])
    assert len([name for name in drawn if name.startswith("yours")]) == 3
    labels = [text.get_text() for text in drawn["yours_pairs1"].axes[0].get_legend().get_texts()]
    assert labels[:2] == ["MADDPG (3)", "MADDPG, yours (3)"]
