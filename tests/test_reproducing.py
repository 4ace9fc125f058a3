"""run_all.sh, and the statistics, tables and figures that come out of it."""

import contextlib
import dataclasses
import errno
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import envs
import ia_marl
import plot
import runlog
from reproduce import claims, compare, curves, experiments, figures, jobs, report

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "docs" / "curves.csv"
TIMES = [f"seconds_per_25000_steps/{part}" for part in ("sampling", "learning", "imputer_training", "imputing")]


def run_all(*flags, cwd=None, **variables):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | variables
    return subprocess.run(["bash", ROOT / "run_all.sh", *flags], env=environment, cwd=cwd, text=True, capture_output=True)


def executable(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def listing(*only, protocol="full"):
    return experiments.jobs_of(only or experiments.EXPERIMENTS, experiments.PROTOCOLS[protocol])


def job(name, flags):
    return experiments.Job(name, "ia_marl", flags.split())


@pytest.fixture
def carry_out(monkeypatch):
    """Run reproduce/jobs.py on a list, and return what it printed and its exit message. Here torch is imported already."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def call(chosen, root, every=None, **options):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                jobs.carry_out(chosen, every or chosen, root, jobs.Args(**options))
            except SystemExit as stop:
                return printed.getvalue(), stop.code
        return printed.getvalue(), None

    return call


def test_the_list_has_one_command_for_each_name_and_is_all_that_the_figures_and_claims_read():
    names = [job.name for job in listing() if job.script != "play"]
    assert len(names) == len(set(names))
    for panels in figures.learning_curves().values():
        for panel in panels:
            assert set(panel.runs.values()) <= set(names)

    metrics = [*report.NAVIGATION, *TIMES, "predator_return", "prey_return", "imputation_rmse_observation"]
    metrics += ["listener_ignoring_messages", "random_predators_vs_fixed_prey"]
    metrics += [f"tested{size}/{metric}" for size in (3, 7, 10, 15) for metric in (*report.NAVIGATION, "settled_rate")]
    random = np.random.default_rng(0)
    history = {"return": np.ones((3, 4)), "global_step": np.ones((1, 4))}
    made_up = {}
    for name in names:
        final = {metric: random.normal(size=3) for metric in metrics}
        made_up[name] = curves.Result(name.split("_")[0], final, history, {"pool": True})
    assert "not run" not in report.page(made_up, [], False).lower()
    assert "not run" in report.page({}, [], False)


def test_a_name_stands_for_its_flags():
    by_name = {job.name: job for job in listing()}
    tag = by_name["tag4_gain_p0.3_pre10000"].settings()
    assert (tag.env_id, tag.num_predators, tag.p_missing, tag.pretrain_episodes, tag.num_seeds) == ("tag", 4, 0.3, 10000, 10)
    assert tag.pool and not tag.against and tag.recipe == "tag"
    paper = by_name["pairs1_paper_gain_p0.1_pre10000_nomask"].settings()
    assert (paper.recipe, paper.batch_size, paper.update_rule, paper.total_timesteps) == ("paper", 1024, "all", 600_000)
    heavy = by_name["pairs3_heavy_drop_p0.5"].settings()
    assert (heavy.num_pairs, heavy.update_rule, heavy.p_missing, heavy.total_timesteps) == (3, "drop", 0.5, 600_000)
    pretraining = [
        by_name[f"pairs1_{x}"].settings().pretrain_episodes for x in ("gain_p0.4", "gain_p0.4_pre0", "heavy_gain_p0.4")
    ]
    assert pretraining == [4000, 0, None]
    assert all("--total-timesteps" in job.flags for job in by_name.values() if job.script == "ia_marl")
    team = by_name["target10_informarl"].settings()
    assert (team.env_id, team.num_agents, team.num_seeds) == ("target", 10, 5)


def test_a_table_spares_only_the_runs_that_it_holds_with_the_same_settings(tmp_path):
    def left(table, protocol):
        return [job.name for job in jobs.not_in_table(listing("coordination", protocol=protocol), table)]

    results = {name: run for name, run in curves.read([PUBLISHED]).items() if name.endswith("5_informarl")}
    table = tmp_path / "curves.csv"
    for run in results.values():
        run.final.pop(curves.FIXED_TEST, None)
    table.write_text(curves.as_table(results))
    assert len(left(table, "few-seeds")) == len(listing("coordination"))  # they were scored on other episodes

    for run in results.values():
        run.final[curves.FIXED_TEST] = np.ones(1)
    del results["line5_informarl"].final["tested7/return"]
    table.write_text(curves.as_table(results))
    assert left(table, "few-seeds") == ["line5_informarl", "line5_informarl/tested7"]  # the test needs its run's folder
    assert len(left(table, "full")) == len(listing("coordination"))  # five seeds, where the table has three


def test_a_failure_stops_nothing_and_a_second_call_skips_or_refuses(carry_out, tmp_path, monkeypatch):
    root = tmp_path / "my results $HOME" / "quick"
    pair, tag = "pairs1_gain_p0.1_pre10000", "tag3_gain_p0.1_pre10000"
    chosen = [job for job in listing("fig7", protocol="quick") if job.name in (pair, tag)]
    chosen += [job for job in listing("fig3", protocol="quick") if job.name == "tag3_ddpg"]

    def plotted():
        return curves.read([root / "curves.csv"]).keys()

    (root / pair).mkdir(parents=True)
    blocker = root / pair / "notes.txt"
    blocker.write_text("mine")
    printed, failure = carry_out(chosen, root)
    assert printed.startswith("3 of 3 runs to do")
    assert "1 of 3 runs failed" in failure and "not empty" in failure
    assert blocker.read_text() == "mine"
    assert "smoke run" in (root / "results.md").read_text()
    assert Image.open(root / "figures" / "fig7.png").width > 500
    assert ia_marl.load_agents(str(root / "tag3_ddpg" / "policy.pt")).args.critic == "local"

    monkeypatch.setattr(figures, "draw_all", lambda results, yours: {})  # once is enough
    blocker.unlink()
    settings_file = root / tag / "args.json"
    settings = settings_file.read_text()
    settings_file.write_text(json.dumps(json.loads(settings) | {"tau": 0.5}))  # as if its default had changed since
    summary_file = root / "tag3_ddpg" / "summary.json"
    written_at = summary_file.stat().st_mtime_ns
    printed, failure = carry_out(chosen, root)
    assert printed.startswith("1 of 3 runs to do") and "--tau was 0.5, now" in failure
    assert summary_file.stat().st_mtime_ns == written_at
    assert pair in plotted() and tag not in plotted()

    settings_file.write_text(settings)
    assert jobs.states(chosen, root)[tag] == jobs.DONE
    summary = json.loads(summary_file.read_text())
    del summary["test_seed"]  # as in a folder from before the fixed test
    summary_file.write_text(json.dumps(summary))
    printed, failure = carry_out(chosen[:1], root, every=chosen)  # runs of other calls are checked too
    assert failure is None
    assert tag in plotted() and "tag3_ddpg" not in plotted()


def test_a_stopped_list_saves_its_runs_and_starts_no_others(carry_out, tmp_path):
    flags = "--eval-every 500 --eval-episodes 5 --total-timesteps"
    log = tmp_path / "logs" / "longest.log"
    ended = threading.Event()

    def stop_once_training():
        while not ended.wait(0.02):
            if log.exists() and "global_step=" in log.read_text():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=stop_once_training).start()
    try:
        _, status = carry_out([job("other", f"{flags} 100000"), job("longest", f"{flags} 200000")], tmp_path, jobs=1)
    finally:
        ended.set()
    assert status == 130 and "Stopped and saved" in log.read_text()
    assert (tmp_path / "longest" / "checkpoint.pt").exists() and not (tmp_path / "other").exists()


def test_run_all_works_from_any_folder_and_each_slurm_job_waits_for_the_one_before(tmp_path):
    (tmp_path / "envs.py").write_text("raise ImportError('the file of a user must not take the place of ours')")
    executable(tmp_path / "sbatch", 'echo "$@" >> calls; cat > script; echo "$(($(wc -l < calls)));cluster"')
    done = run_all("--slurm", "--only", "fig7,crowds", cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.stdout.startswith(f"9 of 9 runs to do, in {tmp_path / 'runs/all/full'}"), done.stderr
    *calls, then_report = (tmp_path / "calls").read_text().splitlines()
    first = [call for call in calls if "--dependency" not in call]
    second = calls[len(first) :]
    numbers = [str(number + 1) for number in range(len(calls))]
    assert [sum(call.count(",") + 1 for call in stage) for stage in (first, second)] == [4, 5]  # runs, then their tests
    assert len(first) > 1 and all(call.endswith("afterany:" + ":".join(numbers[: len(first)])) for call in second)
    assert "--array" not in then_report and then_report.endswith("afterany:" + ":".join(numbers[len(first) :]))


@pytest.mark.parametrize(
    "flags, mention", [("--only fig2,fig9", "'fig9'. Choose from: fig2"), ("--only=", "no experiment"), ("--quik", "--quik")]
)
def test_a_bad_option_is_named(flags, mention, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run_all.sh", *flags.split()])
    with pytest.raises(SystemExit) as stop:
        runlog.cli(jobs.main, jobs.Args)
    assert stop.value.code and mention in f"{stop.value.code}{capsys.readouterr().err}"


def test_jobs_get_the_memory_that_their_replay_needs(monkeypatch):
    by_name = {job.name: job for job in listing()}
    largest, small = by_name["tag5_maddpg"], by_name["target3_informarl"]
    # Ten seeds of 624,000 rows. Six agents have 20 numbers observed, 2 acted, a reward and a flag, of 4 bytes each.
    assert 10 * 624_000 * 6 * 24 * 4 / 1e9 + 1 < jobs.gigabytes(largest) < 8 and jobs.gigabytes(small) == 2
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(jobs, "gpus", list)
    monkeypatch.setattr(jobs.psutil, "virtual_memory", lambda: SimpleNamespace(available=20e9))
    assert jobs.room_for([largest] * 4) == 3 and jobs.room_for([small] * 12) == 10


def test_local_jobs_are_dealt_out_among_the_gpus(monkeypatch, tmp_path):
    given, all_running = [], threading.Barrier(4, timeout=30)

    def process(target, args):
        return SimpleNamespace(start=lambda: given.append(args[-1]), join=all_running.wait, exitcode=0)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(jobs.torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(jobs.multiprocessing.get_context("forkserver"), "Process", process)
    stage = [job(f"run{k}", "") for k in range(8)]
    jobs.run_here([stage], stage, tmp_path, at_once=4)
    assert sorted(given) == ["3"] * 4 + ["5"] * 4


@pytest.mark.skipif("TEST_SLURM" not in os.environ, reason="submits jobs; set TEST_SLURM=1 where a Slurm of your own runs")
def test_slurm_runs_the_list_and_resumes_a_job_that_is_pre_empted_or_out_of_time(carry_out, tmp_path):
    def wait_for(condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    out = tmp_path / "my results"
    done = run_all("--slurm", "--quick", "--only", "fig7", "--out", str(out))
    assert done.returncode == 0 and done.stdout.count("Submitted") >= 2, done.stderr
    wait_for((out / "quick" / "results.md").exists)
    assert len(curves.read([out / "quick" / "curves.csv"])) == 3

    root = out / "one"
    printed, _ = carry_out([job("long", "--total-timesteps 600000 --eval-every 10000 --no-cuda")], root, slurm=True)
    number = printed.split("job ")[1].split(":")[0]
    log = root / "logs" / "long.log"
    wait_for(lambda: log.exists() and "global_step=10000 " in log.read_text())
    subprocess.run(["scontrol", "requeue", f"{number}_0"], check=True)  # what pre-emption does
    wait_for(lambda: "Resuming" in log.read_text())
    subprocess.run(["scontrol", "update", f"JobId={number}_0", "TimeLimit=2"], check=True)  # its time is nearly up
    wait_for(lambda: log.read_text().count("Stopped and saved") == 2)
    subprocess.run(["scontrol", "update", f"JobId={number}_0", "TimeLimit=20"], check=True)  # a requeued job keeps its limit
    wait_for((root / "results.md").exists)
    assert curves.read_folder(root / "long").curves["global_step"].tolist() == [list(range(10000, 600001, 10000))]


@pytest.mark.parametrize("protocol", experiments.PROTOCOLS)
def test_every_drop_run_under_heavy_loss_is_long_enough_for_an_update(protocol):
    drops = [job for job in listing("heavy_loss", protocol=protocol) if "drop" in job.name]
    assert drops
    for job in drops:
        args = job.settings()
        team, _ = ia_marl.make_env(args, 1)
        link = envs.Link.from_flags(args, team.names, envs.EPISODE_LENGTH)
        complete = link.usable_share(args.update_rule).min()
        assert complete * args.total_timesteps >= max(1, args.learning_starts)


def test_intervals_and_verdicts_are_students_and_welchs():
    random = np.random.default_rng(0)
    a, b = random.normal(1, 1, 10), random.normal(0, 3, 4)
    mean, half = curves.interval(a)
    assert (mean - half, mean + half) == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval()))
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    margins = low - 0.01, low + 0.01, high - 0.01, high + 0.01
    assert [curves.verdict(a, b, m) for m in margins] == ["reproduced", "undecided", "undecided", "not reproduced"]
    assert curves.verdict(a[:1], b, -100) == "undecided" and math.isnan(curves.interval(a[:1])[1])


@pytest.mark.parametrize("spread", [1.5, 5])
def test_the_interval_of_kept_covers_the_truth_19_times_in_20(spread):
    random = np.random.default_rng(0)
    draws = [curves.kept(random.normal(-8, 1, 10), random.normal(-6, spread, 10), -14) for _ in range(600)]
    too_low, too_high = np.mean([(share.high < 0.75, share.low > 0.75) for share in draws], 0)
    assert 0.01 < too_low < 0.04 and 0.01 < too_high < 0.04  # an interval of share ± half would miss on one side
    assert math.isnan(curves.kept(np.array([1, 2]), np.array([-5, 6]), 0).low)


def test_a_tie_within_the_margin_is_no_win():
    a = np.array([-0.1, 0, 0.1])
    assert [claims.judge("", a, "beats", a, slack).verdict for slack in (0.1, 1)] == ["undecided", "not reproduced"]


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
    results["tag4_gain_p0.1_pre10000"] = results["tag4_gain_p0.1_pre10000"]._replace(settings={"num_seeds": 3})
    assert list(claims.timing_claims(results))[-1].first == "unlike runs"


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
    assert "| pairs1\\_gain\\_p0.2 | 10 | 200,000 |" in (tmp_path / "compare.md").read_text()
    yours = saved.pop("yours_pairs1.png")
    assert saved.keys() == {path.name for path in (ROOT / "docs" / "figures").iterdir()}
    yours.savefig(io.BytesIO())  # this fails if the folder's name is read as a formula
    labels = [text.get_text() for text in yours.axes[0].get_legend().get_texts()]
    assert labels[0] == "MADDPG (10)" and any("method (3)" in label for label in labels)
    assert PUBLISHED.stat().st_size < 2e6


def test_the_readmes_headline_figures_stand_in_the_sections_that_it_links_to():
    def numbers(text):
        return set(re.findall(r"-?\d+(?:\.\d+)?%?", text))

    row = r"^\| \[.*?\]\((docs/[\w-]+\.md)#([\w-]+)\).*? \| (.*) \| (.*) \|$"
    rows = re.findall(row, (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(rows) >= 6
    for page, anchor, ours, beside in rows:
        _, *sections = re.split(r"^#+ ", (ROOT / page).read_text(), flags=re.MULTILINE)
        (section,) = [text for text in sections if text.splitlines()[0].lower().replace(" ", "-") == anchor]
        assert numbers(ours) <= numbers(section), ours
        if anchor != "learnt-coordination":  # this one is set beside another page's figures
            assert numbers(beside) <= numbers(section), beside


def test_the_page_says_which_runs_were_made_before_recipes(mine, tmp_path):
    folder = shutil.copytree(mine, tmp_path / "old")
    settings = json.loads((folder / "args.json").read_text())
    del settings["recipe"], settings["starts"]
    (folder / "args.json").write_text(json.dumps(settings | {"format_version": 1}))
    old, new = curves.read_folder(folder), curves.read_folder(mine)
    ia_marl.train(ia_marl.Args(run_dir=str(folder), resume=True, recipe="tuned"))  # this rewrites it in today's format
    assert curves.HAS_RECIPE not in curves.read_folder(folder).final
    assert report.settings_note({"pairs1_maddpg": new, "yours": old}) == ""
    assert "These runs were made with earlier" in report.settings_note({"pairs1_maddpg": old, "pairs1_heavy_maddpg": new})
    mixed = {"pairs1_maddpg": old, "pairs1_ddpg": new, "tag4_ddpg": old, "tag4_maddpg": old}
    assert "runs `pairs1_maddpg`, `tag4_*` were" in report.settings_note(mixed)


def test_the_pages_say_which_runs_on_target_had_no_lookahead():
    today = {"env_id": "target", "features": "tuned", "lookahead": "edges"}
    scores, steps = {"return": np.array([70.0, 71.0]), curves.FIXED_TEST: 1}, {"global_step": np.array([[100.0]])}
    old, new = (curves.Result("target3", scores, steps, settings) for settings in ({"p_missing": 0}, today))
    yours, ours = (compare.Method("a", run.final["return"], run) for run in (new, old))
    assert compare.against(yours, ours)[-1] == "lookahead" and compare.against(yours, yours)[-1] == ""
    assert report.lookahead_note({"target3_rvdn": new, "target3_informarl_paper": old, "line3_rmappo": old}) == ""
    assert "These runs on Target had" in report.lookahead_note({"target3_rvdn": old})
    assert "runs `target3_rvdn` on" in report.lookahead_note({"target3_rvdn": old, "target3_emp": new})


def test_a_run_of_another_recipe_is_marked_unless_it_names_none():
    def method(**settings):
        run = made_up([1, 2], **settings)
        return compare.Method("", run.final["return"], run._replace(final=run.final | {curves.HAS_RECIPE: np.ones(1)}))

    yours = method(recipe="tuned"), method(recipe="tag"), method()
    assert ["recipe (tag)" in compare.against(one, method(recipe="tag"))[-1] for one in yours] == [True, False, False]
    migrated = compare.Method("", np.ones(2), made_up([1, 2], script="ia_marl", recipe="paper"))  # a folder of format 1
    assert "recipe (paper)" in compare.against(migrated, method(recipe="paper"))[-1]


@pytest.mark.parametrize("changed", [{"recipe": "paper"}, {"total_timesteps": 5}])
def test_no_verdict_or_share_rests_on_runs_of_two_recipes_or_lengths(changed):
    results = curves.read([PUBLISHED])
    results = {name: run for name, run in results.items() if name.startswith("tag3")}
    assert "%" in report.tag_table(results)
    results["tag3_maddpg"].settings.update(changed)
    assert {claim.first for claim in claims.ia_marl_claims(results) if claim.verdict != "not run"} == {"unlike runs"}
    assert "%" not in report.tag_table(results)


def test_the_page_says_when_a_baseline_explored_for_longer():
    assert report.exploration_note({"target3_rvdn": made_up([1], exploration_steps=10_000), "target3_gpg": made_up([1])}) == ""
    assert "explored for longer" in report.exploration_note({"target7_dgn_atoc": made_up([1], exploration_steps=50_000)})


def test_a_section_s_notes_name_its_own_runs_alone():
    results = curves.read([PUBLISHED])
    for run in results.values():
        run.final[curves.FIXED_TEST] = np.ones(1)
    del results["line5_informarl"].final[curves.FIXED_TEST]
    sections = re.split(r"^#+ ", report.page(results, [], False), flags=re.MULTILINE)
    assert [text.splitlines()[0] for text in sections if "`line5_*` were scored on other" in text] == ["Learnt coordination"]


def test_every_baseline_that_ends_level_with_informarl_is_named():
    scores = {"informarl_short": 100, "rqmix": 99, "emp": 97, "gpg": 105}  # the margin is 2%
    results = {f"target7_{method}": made_up([x - 0.1, x, x + 0.1]) for method, x in scores.items()}
    assert report.rivals_list(results) == "- With 7 agents on Target, these end level with InforMARL: RQMIX; GPG."


def test_a_claim_in_tag_needs_the_same_opponents_on_both_sides():
    def run(score, **settings):
        scores = score + np.array([-0.1, 0, 0.1])
        final = {"predator_return": scores, "prey_return": -scores, "random_predators_vs_fixed_prey": 0 * scores}
        return curves.Result("tag3", final | {curves.FIXED_TEST: 1}, {"global_step": np.ones((1, 1))}, settings)

    ours = run(20, pool=True)
    for other, verdict, unlike in (run(20, pool=True), "reproduced", ""), (run(20), "undecided", "opponents; "):
        judged = claims.ia_marl_claims({"tag3_maddpg": ours, "tag3_gain_p0.2_pre10000": other})
        (claim,) = (claim for claim in judged if claim.verdict != "not run")
        assert claim.verdict == verdict
        a, b = (compare.Method("", x.final["predator_return"], x) for x in (ours, other))
        assert compare.against(a, b)[-1] == f"{unlike}recipe (earlier defaults)"


@pytest.mark.parametrize("difference", ["none", "lookahead", "assignment", "test"])
def test_no_claim_on_navigation_is_decided_by_runs_that_differ_in_more_than_their_method(difference):
    def run(changed):
        scores = np.array([69.9, 70, 70.1])
        metrics = ["return", "completion_time"]
        metrics += [f"tested{size}/{metric}" for size in (3, 7, 10, 15) for metric in metrics]
        final = dict.fromkeys(metrics, scores) | {curves.FIXED_TEST: 1, curves.LEARNT: 1}
        settings = {"env_id": "target", "features": "tuned", "lookahead": "none" if changed == "lookahead" else "edges"}
        final.pop({"assignment": curves.LEARNT, "test": curves.FIXED_TEST}.get(changed), None)
        return curves.Result("target3", final, {"return": scores[:, None]}, settings)

    one_of_each_group = {"target3_local", "target7_emp", "target7_informarl", "line7_rmappo"}
    results = {name: run(difference if name in one_of_each_group else "none") for name in experiments.NAMES}
    undecided = [claim for claim in claims.informarl_claims(results) if claim.verdict == "undecided"]
    assert [claim.first for claim in undecided] == ["unlike runs"] * (0 if difference == "none" else 4)


def test_the_pool_flag_means_nothing_outside_tag_but_the_learner_and_the_test_do():
    old = made_up([1, 2], script="ia_marl")._replace(world="pairs1")
    migrated = old._replace(settings=old.settings | {"pool": True})
    new = migrated._replace(final=old.final | {curves.HAS_RECIPE: np.ones(1)})
    assert curves.alike(old, migrated) and not curves.alike(migrated, new)
    few, many = (compare.Method("", np.ones(2), new._replace(final=new.final | {"eval_episodes": n})) for n in (10, 500))
    assert [compare.against(few, other)[-1] for other in (few, many)] == ["", "test episodes"]


def test_the_paper_column_and_the_overview_read_their_own_runs():
    noise = np.array([-0.01, 0, 0.01])
    scores = {"maddpg": -6, "gain_p0.1": -6, "drop_p0.1": -6, "token_p0.1": -9, "paper_maddpg": -6, "paper_gain_p0.1": -9}
    results = {
        f"pairs1_{name}": curves.Result("pairs1", {"return": x + noise, "listener_ignoring_messages": -16 + noise}, {})
        for name, x in scores.items()
    }
    assert report.recipes_table(results).splitlines()[2] == "| `gain_p0.1` | 3 |  | -9.0 ± 0.0 |"  # it may not be `tuned`
    results["pairs1_gain_p0.1"] = results["pairs1_gain_p0.1"]._replace(settings={"recipe": "tuned"})
    text = report.verdict_table(list(claims.ia_marl_claims(results)), claims.ia_marl_claims(results, paper=True))
    (row,) = (line for line in text.splitlines() if "`gain_p0.1` matches" in line)
    assert "| Verdict | `paper` |" in text and row.endswith("| reproduced | not reproduced |")
    assert "judges 1 of them under `--recipe paper`: 1 not reproduced." in text
    assert report.recipes_table(results).splitlines()[2] == "| `gain_p0.1` | 3 | -6.0 ± 0.0 | -9.0 ± 0.0 |"
    assert report.overview_table(results).splitlines()[2].endswith("| 1 | 0 | 0 |")
    assert report.rivals_list(results) == "- `drop` does as well as GAIN: 1 pair at p = 0.1."
    del results["pairs1_maddpg"]  # which sets the margin
    assert claims.level_rivals(results) == {}
    everything = [*claims.ia_marl_claims({}), *claims.informarl_claims({})]
    assert len(everything) == 82 and all(claim.words.startswith(tuple(claims.TOPICS)) for claim in everything)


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
        ("a,w,tested15/return,0,nan,", "line 5 has the score nan"),
        ("a,w,tested15/return,0,7,", r"tested15/return for \[0\]"),
        ("a,w,global_step,1,,1 9", "differ in their global_step"),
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


# Whose run is it, and how does it compare?


def test_a_folder_is_one_of_our_runs_only_with_that_run_s_settings(mine, tmp_path):
    def names(name, **settings):
        folder = shutil.copytree(mine, tmp_path / name, dirs_exist_ok=True)
        (folder / "args.json").write_text(json.dumps(json.loads((mine / "args.json").read_text()) | settings))
        return list(curves.read([folder]))

    ours = dataclasses.asdict(ia_marl.Args(p_missing=0.2, pretrain_episodes=4000, total_timesteps=200_000, num_seeds=3))
    assert names("pairs1_gain_p0.2", **ours) == ["pairs1_gain_p0.2"]
    assert names("pairs1_gain_p0.2", **ours | {"format_version": 1, "total_timesteps": 600_000}) == ["pairs1_gain_p0.2"]
    assert names("pairs1_gain_p0.2", **ours | {"format_version": 1, "gamma": 0.95}) == ["pairs1_gain_p0.2"]
    for changed in {"gamma": 0.95}, {"total_timesteps": 600_000}, {"format_version": 1, "imputer": "mean"}:
        assert names("pairs1_gain_p0.2", **ours | changed) == ["pairs1_gain_p0.2 (yours)"]
    for name in "pairs2_gain_p0.2_pre10000", "target3_gpg", "pairs2_residual_p0.4_every100":
        assert names(name, **ours) == [f"{name} (yours)"]


@pytest.mark.parametrize("size, steps", [(3, 600_000), (4, 900_000), (5, 1_200_000)])
def test_a_tag_run_of_format_1_is_still_ours_at_the_length_that_it_had(size, steps):
    stored = dataclasses.asdict(ia_marl.PaperArgs(env_id="tag", num_predators=size, total_timesteps=steps))
    stored["script"] = "ia_marl"
    assert experiments.differences(f"tag{size}_maddpg", stored, is_format_1=True) == ""
    assert "--total-timesteps" in experiments.differences(f"tag{size}_maddpg", stored, is_format_1=False)
    assert experiments.differences(f"tag{size}_maddpg", stored | {"total_timesteps": 1000}, is_format_1=True)


def test_a_table_of_format_1_keeps_our_runs_and_a_new_row_without_settings_is_the_user_s(tmp_path):
    old = [line.replace("a,w", "pairs1_gain_p0.2,pairs1") for line in [*TABLE, "a,w,eval_episodes,0,500,"]]
    migrated = read_lines(old, tmp_path)
    assert compare.loss_of(migrated["pairs1_gain_p0.2"]) == "p = 0.2"
    new = curves.as_table(migrated).splitlines()
    again = read_lines([*new, *(line.replace("a,w", "pairs1_maddpg,pairs1") for line in TABLE[1:])], tmp_path)
    assert {name: compare.loss_of(run) for name, run in again.items()} == {
        "pairs1_gain_p0.2": "p = 0.2",
        "pairs1_maddpg (yours)": "unknown loss",
    }
    with pytest.raises(runlog.UserError, match="line 6 has 'p=0.2' where settings belong"):
        read_lines([*new, "b,w,return,0,5,3 4,p=0.2"], tmp_path)


def test_rows_added_by_hand_are_never_ours_and_survive_being_written_back(tmp_path):
    rows = [*TABLE, "a,w,collisions_per_agent,0,,1 2", "a,w,collisions_per_agent,1,,3 4"]
    rows = [row.replace("a,w", "target3_gpg,Target3").replace(",1,", ",42,") for row in rows]
    again = read_lines([curves.as_table(read_lines(rows, tmp_path))], tmp_path)
    assert list(again) == ["target3_gpg (yours)"]
    (run,) = again.values()
    assert (run.world, run.seeds, run.curves["collisions_per_agent"].tolist()) == ("target3", (0, 42), [[1, 2], [3, 4]])


def test_plotting_again_loses_no_run_and_no_column(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "draw_all", lambda results, yours: {})
    table, other = tmp_path / "curves.csv", tmp_path / "other.csv"
    table.write_text("\n".join(TABLE))
    other.write_text("\n".join(TABLE).replace("a,w", "a,v"))
    for inputs, message in ([other], "holds other runs"), ([table, other], "Rename one"):
        with pytest.raises(runlog.UserError, match=message):
            report.write(inputs, tmp_path)
    table.write_text("\n".join(row + ",notes" for row in TABLE))
    with pytest.raises(runlog.UserError, match="would lose its column 'notes'"):
        report.write([table], tmp_path)


def test_run_all_keeps_the_rows_that_a_user_added_and_drops_its_own_outdated_ones(mine, tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "draw_all", lambda results, yours: {})
    monkeypatch.setattr(jobs, "states", lambda *_: {"done": jobs.DONE, "outdated": jobs.TO_DO})
    shutil.copytree(mine, tmp_path / "done")
    (tmp_path / "curves.csv").write_text("\n".join([*TABLE, *(row.replace("a,w", "outdated,w") for row in TABLE[1:])]))
    jobs.finish([], [job("done", ""), job("outdated", "")], tmp_path)
    assert curves.read([tmp_path / "curves.csv"]).keys() == {"a", "done"}


def made_up(scores, steps=1000, **settings):
    settings = {"script": "informarl", "code": "a", "seed": 1, "p_missing": 0.2} | settings
    final = {"return": np.array(scores, float), curves.FIXED_TEST: np.ones(1)}
    return curves.Result("target3", final, {"global_step": np.array([[steps]])}, settings)


def test_your_folders_are_pooled_and_judged_against_our_runs_under_the_same_loss():
    ours = {"same": made_up([1, 2, 3, 6]), "longer": made_up([20, 21], steps=2000), "lossless": made_up([5, 6], p_missing=0)}
    yours = {"a": made_up([4, 5]), "b": made_up([5, 6, 9], seed=2), "edited": made_up([7], code="b")}
    yours["lossier"] = made_up([1, 1.5], p_missing=0.5)
    pooled, edited, lossier = compare.tables(ours, yours)
    assert pooled.caption == "Target, 3 agents, p = 0.2"
    chance = stats.mannwhitneyu([4, 5, 6, 9], [1, 2, 3, 6]).statistic / 16
    assert pooled.rows == [
        ["a + b", "4", "1,000", "6.00 ± 3.44", "5.50", "", "", ""],  # seed 2 is in both folders, and counts once
        ["longer", "2", "2,000", "20.50 ± 6.35", "20.50", "0.00", "yours is worse", "steps"],
        ["same", "4", "1,000", "3.00 ± 3.44", "2.50", f"{chance:.2f}", "undecided", ""],
    ]
    assert edited.rows[1][-2] == "too few seeds" and lossier.rows[1][::7] == ["lossless", "loss (no loss)"]


def test_two_scores_for_one_seed_are_two_methods():
    found = compare.tables({}, {"base": made_up([4, 5]), "variant": made_up([1, 2])})
    assert [table.rows[0][:2] for table in found] == [["base", "2"], ["variant", "2"]]


def test_both_sides_are_judged_by_one_metric():
    yours = made_up([4, 5])._replace(world="tag3")
    ours = yours._replace(final={"return": np.array([1.0, 2]), "predator_return": np.array([20.0, 21])})
    (table,) = compare.tables({"ours": ours}, {"yours": yours})
    assert table.rows[1][4] == "1.50" and table.caption.endswith("all agents")


NASTY = r"[*]a_b|c \\input{x} $^~%#& <b>é 方法"


def test_a_name_stays_text_in_the_comparison():
    found = compare.tables({"ours": made_up([1, 2])}, {NASTY: made_up([2, 3])})
    row = compare.as_markdown(found).splitlines()[-2]
    cells = re.split(r"(?<!\\)\|", row)[1:-1]
    assert len(cells) == len(compare.HEADER) and re.sub(r"\\(.)", r"\1", cells[0].strip()) == NASTY
    assert compare.as_latex(found).isascii() and r"\input" not in compare.as_latex(found)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    found = compare.tables({"ours": made_up([1, 2])}, {NASTY: made_up([2, 3])._replace(world="target3"), "b": made_up([1])})
    (tmp_path / "compare.tex").write_text(compare.as_latex(found))
    done = subprocess.run(["pdflatex", "-halt-on-error", "compare.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
