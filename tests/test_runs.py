"""Whole commands as a user types them. They run in this process, unless a real one proves something more."""

import csv
import importlib
import importlib.machinery
import importlib.util
import json
import math
import os
import random
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.testing import assert_close

import envs
import gain
import ia_marl
import runlog

pytestmark = pytest.mark.usefixtures("short_episodes")
ROOT = Path(__file__).parents[1]
# A test that takes `script` runs for each of these, unless it names one: runlog.py does the same for both.
# A run has 1000 steps in 8 or more iterations, with a log row every 250.
SCRIPTS = {
    "ia_marl": "--p-missing 0.2 --learning-starts 50 --batch-size 16 --hidden-size 8",
    "informarl": "--p-missing 0.2 --num-minibatches 1 --update-epochs 1 --hidden-size 8 --graph-width 4",
}
SHORT = "--total-timesteps 1000 --eval-every 250 --eval-episodes 5 --num-seeds 2 --no-cuda"


@pytest.fixture(params=SCRIPTS)
def script(request):
    return request.param


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def full_episodes(short_episodes, monkeypatch):
    """For a test that learns, or starts a real process."""
    monkeypatch.setattr(envs, "EPISODE_LENGTH", 25)
    monkeypatch.setattr(gain, "GAIN", gain.GAIN.func)


def words(script, flags):
    episodes = f"--num-envs {125 // envs.EPISODE_LENGTH}"  # an iteration has 125 steps, however short the episodes are
    if script == "ia_marl":
        episodes += f" --pretrain-episodes {375 // envs.EPISODE_LENGTH}"
    return shlex.split(f"{SHORT} {episodes} {SCRIPTS[script]} {flags}")  # where a flag comes twice, the later one holds


def run(script, flags=""):
    """The exit status: 0, a number, or the message that Python prints before it exits with 1. A traceback fails the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [f"{script}.py", *words(script, flags)])
        try:
            importlib.import_module(script).main()
        except SystemExit as stop:
            return stop.code
    return 0


def refused(status, *mentions):
    assert isinstance(status, str) and status.startswith("Error: ") and "\n" not in status, status
    assert all(mention in status for mention in mentions), status
    return True


@contextmanager
def process(script, flags):
    command = [sys.executable, ROOT / f"{script}.py", *words(script, flags)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def at_tick(count, action):
    """Do something to the run just before its `count`-th call of Run.tick."""
    tick, calls = runlog.Run.tick, iter(range(1, 10**9))

    def counted(self, *args):
        if next(calls) == count:
            action()
        tick(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runlog.Run, "tick", counted)
        yield


def crash():
    sys.exit("crashed")


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def table(folder):
    with Path(folder, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def events(folder):
    files = sorted(Path(folder).glob("events.out.tfevents.*"))
    every = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [(x.tag, event.step, x.simple_value) for event in every for x in event.summary.value if x.HasField("simple_value")]


def numbers(folder):
    """All that a finished run reports, apart from times. As text, so that NaN equals NaN."""
    rows = [{tag: x for tag, x in row.items() if not re.search("time/|SPS", tag)} for row in table(folder)]
    return rows, [str(event) for event in events(folder) if not re.search("time/|SPS", event[0])], summary(folder)["eval"]


def assert_same_run(a, b):
    assert numbers(a) == numbers(b)
    assert_close(*(runlog.load_checkpoint(folder)["state"] for folder in (a, b)), atol=0, rtol=0, equal_nan=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


# The run folder


def test_a_run_leaves_settings_logs_a_checkpoint_and_a_summary(script, capsys):
    assert run(script) == 0
    (folder,) = Path("runs").iterdir()
    settings, result = json.loads((folder / "args.json").read_text()), summary(folder)
    assert folder.name.startswith(f"{settings['env_id']}__{script}__1__")
    assert capsys.readouterr().out.splitlines()[0] == f"Starting {folder}: recipe tuned, on cpu, with 1 thread"
    assert settings["format_version"] == 4 and settings["versions"]["torch"] and "git_commit" in settings
    assert result["steps_per_second"] > 0 and result["seconds"] > 0 and len(set(result["eval"]["return"])) == 2
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["format_version"] == 4
    rows = [row for row in table(folder) if row["phase"] == "train"]
    assert [(int(row["global_step"]), row["seed"]) for row in rows] == [(250 * k, s) for k in range(1, 5) for s in "01"]
    means = [(float(a["eval/return"]) + float(b["eval/return"])) / 2 for a, b in zip(rows[::2], rows[1::2], strict=True)]
    assert [value for tag, _, value in events(folder) if tag == "eval/return"] == pytest.approx(means)


def test_a_run_shorter_than_eval_every_still_logs_its_last_step(script):
    assert run(script, "--run-dir a --eval-every 1000000 --total-timesteps 125 --num-seeds 1") == 0
    assert [row["global_step"] for row in table("a")] == ["125"]


def test_an_existing_folder_is_never_overwritten(script="ia_marl"):
    run(script, "--run-dir a")
    before = contents("a")
    assert refused(run(script, "--run-dir a"), "not empty", "--resume")
    assert refused(run(script, "--run-dir a/args.json"), "a/args.json")
    assert contents("a") == before


@pytest.mark.parametrize("name", ["notes.txt", "args.json", "checkpoint.pt"])
def test_resume_leaves_someone_else_s_folder_alone(name, script="ia_marl"):
    Path("a").mkdir()
    for file in name, "metrics.csv", "events.out.tfevents.1":
        Path("a", file).write_text('{"theirs": 1}')
    before = contents("a")
    assert refused(run(script, "--run-dir a --resume")) and contents("a") == before


def test_runs_started_in_the_same_second_get_a_folder_each(monkeypatch, script="ia_marl"):
    monkeypatch.setattr(runlog, "time", SimpleNamespace(time=lambda: 1e9, perf_counter=time.perf_counter))
    assert run(script) == run(script) == 0
    assert_same_run(*Path("runs").iterdir())


def test_a_run_needs_no_git(monkeypatch, script="ia_marl"):
    monkeypatch.setenv("PATH", "")
    assert run(script, "--run-dir a") == 0


# Stopping and resuming


@pytest.mark.parametrize(
    "script, tick, number",
    [
        ("ia_marl", 2, signal.SIGTERM),
        ("ia_marl", 3, signal.SIGINT),
        ("ia_marl", 7, signal.SIGTERM),
        ("informarl", 5, signal.SIGINT),
    ],
)
def test_a_stopped_run_resumes_to_the_numbers_of_an_unbroken_one(script, tick, number, capsys):
    """For ia_marl, tick 2 falls within pre-training and tick 3 just after the restart."""
    handler = signal.getsignal(number)
    run(script, "--run-dir whole")
    with at_tick(tick, lambda: signal.raise_signal(number)):
        assert run(script, "--run-dir broken") == 128 + number
    assert "--resume --run-dir 'broken'" in capsys.readouterr().err and not Path("broken/summary.json").exists()
    assert signal.getsignal(number) == handler
    for _ in range(2):  # the second time, it has already finished
        assert run(script, "--run-dir broken --resume") == 0
        assert "Resuming" in capsys.readouterr().out
        assert_same_run("whole", "broken")


@pytest.mark.parametrize("checkpoint", [True, False])
def test_rows_logged_after_the_last_checkpoint_are_not_logged_twice(checkpoint, script="ia_marl"):
    run(script, "--run-dir whole")
    if checkpoint:
        with at_tick(3, crash):
            run(script, "--run-dir broken --checkpoint-seconds 0")
    with at_tick(5, crash):
        assert run(script, "--run-dir broken --resume") == "crashed"
    before = contents("broken")
    assert len(table("broken")) >= 4
    assert refused(run(script, "--run-dir broken --resume --seed 2"), "--seed was 1, now 2") and contents("broken") == before
    assert run(script, "--run-dir broken --resume") == 0
    assert_same_run("whole", "broken")


def test_a_real_process_survives_kill_9(full_episodes, script="ia_marl"):
    flags = "--total-timesteps 1500 --checkpoint-seconds 0"
    with process(script, f"{flags} --run-dir broken") as child:
        assert any("train global_step=500 " in line for line in child.stdout)
        while child.poll() is None and not Path("broken/checkpoint.pt.partial").exists():
            pass  # aim for the middle of a write
        child.kill()
        assert "Traceback" not in child.communicate(timeout=60)[1]
        assert child.returncode == -9
    assert runlog.load_checkpoint("broken")["rows"]
    for folder in "broken", "whole":
        assert run(script, f"{flags} --checkpoint-seconds 1000 --run-dir {folder} --resume") == 0
    assert_same_run("whole", "broken")
    assert not list(Path("broken").glob("*.partial"))


@pytest.mark.parametrize("victim", ["checkpoint", "events"])
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_gives_one_message_and_keeps_the_last_checkpoint(victim, script="ia_marl"):
    """A limit on the size of a file fails a write just as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        (file,) = Path("broken").glob(victim + "*")
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size // (2 if victim == "checkpoint" else 1), limits[1]))

    run(script, "--run-dir whole")
    with at_tick(4, crash):
        run(script, "--run-dir broken --checkpoint-seconds 0")
    good = Path("broken/checkpoint.pt").read_bytes()
    try:
        with at_tick(1, fill):
            status = run(script, "--run-dir broken --resume" + " --checkpoint-seconds 0" * (victim == "checkpoint"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert refused(status, "Free some space") and Path("broken/checkpoint.pt").read_bytes() == good
    assert not list(Path("broken").glob("*.partial")) and run(script, "--run-dir broken --resume") == 0
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_second_run_cannot_resume_a_folder_that_is_in_use(seconds, script="ia_marl"):
    def intrude():
        with torch.random.fork_rng([]):
            assert refused(run(script, "--run-dir a --resume"), "Another process")

    run(script, "--run-dir whole")
    with at_tick(5, intrude):
        assert run(script, f"--run-dir a --checkpoint-seconds {seconds}") == 0
    assert_same_run("whole", "a")


def test_resuming_with_other_settings_names_each_and_changes_nothing(script="ia_marl"):
    run(script, "--run-dir a --gamma 0.5")
    before, status = contents("a"), run(script, "--run-dir a --resume --gamma 0.25 --num-seeds 3 --total-timesteps 875")
    assert refused(status, "--gamma was 0.5, now 0.25", "--num-seeds was 2, now 3", "--total-timesteps was 1000, now 875")
    assert contents("a") == before
    Path("a/checkpoint.pt").unlink()
    assert refused(run(script, "--run-dir a --resume --gamma 0.5"), "has finished") and Path("a/summary.json").exists()


def test_a_flag_added_since_the_checkpoint_must_keep_its_default(script="ia_marl"):
    run(script, "--run-dir a")
    saved = torch.load("a/checkpoint.pt")
    del saved["args"]["gamma"]
    torch.save(saved, "a/checkpoint.pt")
    assert refused(run(script, "--run-dir a --resume --gamma 0.25"), "--gamma") and run(script, "--run-dir a --resume") == 0


def test_raising_total_timesteps_extends_a_run(script):
    run(script, "--run-dir a --total-timesteps 250")
    before, seconds = table("a"), summary("a")["seconds"]
    assert run(script, "--run-dir a --resume --total-timesteps 500") == 0
    assert table("a")[:-2] == before and table("a")[-1]["global_step"] == "500" and summary("a")["seconds"] > seconds


@pytest.mark.parametrize("flags", ["--env-id tag --imputer residual", "--buffer-size 400", "--buffer-size 1500"])
def test_an_extended_run_is_the_longer_run(flags):
    """The ring grows; or is full and has wrapped; or grows and then wraps."""
    run("ia_marl", f"{flags} --run-dir whole --total-timesteps 2000")
    run("ia_marl", f"{flags} --run-dir extended")
    assert run("ia_marl", f"{flags} --run-dir extended --resume --total-timesteps 2000") == 0
    assert_same_run("whole", "extended")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_damaged_or_foreign_checkpoint_gets_a_plain_message(script="ia_marl"):
    run(script, "--run-dir a")
    path = Path("a/checkpoint.pt")
    good, saved = path.read_bytes(), torch.load(path)
    at = good.index(saved["rng"].numpy().tobytes()) + 100
    for damaged in b"", b"text", good[: len(good) // 2], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
        path.write_bytes(damaged)
        assert refused(run(script, "--run-dir a --resume"), "damaged")
    for foreign, mention in [
        (torch.nn.Linear(1, 1).state_dict(), "not a checkpoint of this project"),
        (saved | {"state": Payload()}, "not a checkpoint of this project"),
        (saved | {"format_version": 99}, "format 99"),
        (saved | {"script": "another"}, "another.py"),
    ]:
        torch.save(foreign, path)
        assert refused(run(script, "--run-dir a --resume"), mention)
    assert not Path("unpickled").exists() and Path("a/summary.json").exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_flipped_bit_anywhere_is_refused_or_harmless():
    saved = {"format_version": 3, "script": "x", "args": {}, "state": {"a": torch.arange(5.0), "b": torch.ones(3)}}
    torch.save(saved, "good.pt")
    good, choose = Path("good.pt").read_bytes(), random.Random(0)
    for at in choose.sample(range(len(good)), 400):
        Path("bad.pt").write_bytes(good[:at] + bytes([good[at] ^ 1 << choose.randrange(8)]) + good[at + 1 :])
        try:
            assert_close(runlog.load_checkpoint("bad.pt")["state"], saved["state"], atol=0, rtol=0)
        except runlog.UserError:
            pass


# Weights & Biases


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in that keeps what it is sent."""
    module = ModuleType("wandb")
    module.__spec__, module.Error, module.sent = importlib.machinery.ModuleSpec("wandb", None), ConnectionError, []
    session = SimpleNamespace(log=module.sent.append, define_metric=lambda *_, **__: None)
    module.exit_codes = []
    session.finish = lambda exit_code: module.exit_codes.append(exit_code)
    module.init = lambda **_: session
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_track_sends_what_tensorboard_gets_from_before_a_resume_too(wandb, script="ia_marl"):
    run(script, "--run-dir a")
    assert run(script, "--run-dir a --resume --track --total-timesteps 1500") == 0
    sent = [(tag, row["global_step"], x) for row in wandb.sent for tag, x in row.items() if tag != "global_step"]
    assert str(sent) == str(events("a")) and sent
    with at_tick(1, crash):
        run(script, "--run-dir b --track")
    assert wandb.exit_codes == [0, 1]


def test_a_track_that_cannot_start_deletes_nothing(wandb, monkeypatch, script="ia_marl"):
    def init(**_):
        raise wandb.Error("No API key.")

    run(script, "--run-dir a")
    before, wandb.init = contents("a"), init
    for folder in "a", "b":
        assert refused(run(script, f"--run-dir {folder} --resume --track"), "No API key")
    monkeypatch.setitem(sys.modules, "wandb", None)
    for folder in "a", "c":
        assert refused(run(script, f"--run-dir {folder} --resume --track"), "pip install wandb")
    assert contents("a") == before and run(script, "--run-dir b --resume") == 0 and not Path("c").exists()


@pytest.mark.skipif(importlib.util.find_spec("wandb") is None, reason="wandb is not installed")
def test_track_works_offline_with_the_real_wandb(full_episodes, monkeypatch, tmp_path, script="ia_marl"):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CONFIG", "CACHE", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    with process(script, "--run-dir a --track") as child:
        assert "Traceback" not in child.communicate(timeout=120)[1] and child.returncode == 0
    (record,) = Path("a/wandb").glob("offline-run-*/*.wandb")
    last = [value for tag, _, value in events("a") if tag == "eval/return"][-1]
    assert b"eval/return" in record.read_bytes() and repr(last).encode() in record.read_bytes()
    run(script, "--run-dir b")
    assert_same_run("a", "b")


# Bad input


@pytest.mark.parametrize(
    "flags",
    ["--p-missing 1", "--p-missing -0.1", "--p-missing 20", "--p-missing nan", "--burst-length 0.5", "--num-seeds 0"]
    + ["--p-missing-per-agent 0.1", "--seed -1", "--gamma 1.5", "--learning-rate 0", "--learning-rate inf", "--num-envs 0"]
    + ["--total-timesteps 0", "--total-timesteps 20", "--eval-every 0", "--checkpoint-seconds nan", "--resume"],
)
def test_a_bad_value_is_named_before_any_folder_is_made(script, flags):
    assert refused(run(script, flags), flags.split()[0]) and not Path("runs").exists()


@pytest.mark.parametrize("flags", ["--imputer gian", "--update-rule some", "--p-mising 0.2", "--seed one"])
def test_an_unknown_name_is_never_ignored(script, flags, capsys):
    assert run(script, flags) == 2 and flags.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, mention",
    [
        ("--env-id speaker_lisener", "speaker_listener"),
        ("--env-id mpe2.simple_spread_v4 --env-kwargs N=4", "JSON object"),
        ("--env-id mpe2.simple_spread_v4 --env-kwargs [4]", "JSON object"),
        ("--against a", "--env-id tag"),
        ("--env-id tag --against nowhere", "no checkpoint.pt in nowhere"),
        ("--env-id tag --p-missing 0.4 --update-rule drop", "1.68% of steps are usable"),
        ("--p-missing 0.5 --burst-length 1", "no step is usable"),
        ("--p-missing 0.999999999", "no step is usable"),
        ("--num-seeds 1000000000", "GB of memory"),
        ("--num-envs 1000000000", "GB of memory"),
        ("--hidden-size 10000000", "memory"),
        ("--env-id tag --num-predators 1000000", "memory"),
        ("--total-timesteps 100000000000 --buffer-size 100000000000", "GB of memory"),
    ],
)
def test_ia_marl_says_what_is_wrong(flags, mention):
    assert refused(run("ia_marl", flags), mention) and not Path("runs").exists()


def test_an_agent_that_never_had_data_is_no_result(monkeypatch):
    monkeypatch.setattr(envs.Link, "usable", lambda self, arrived, acted, rule: acted & torch.tensor([True, False]))
    assert refused(run("ia_marl", "--run-dir a"), "never had a usable step") and not Path("a/summary.json").exists()


def test_a_non_finite_loss_stops_the_run(script):
    assert refused(run(script, "--run-dir a --learning-rate 1e18"), "no longer finite", "--learning-rate")
    assert not Path("a/summary.json").exists()


@pytest.mark.parametrize("env_id", ["speaker_listener", "tag"])
def test_a_diverged_seed_is_reported_and_leaves_the_others_alone(env_id, monkeypatch, capsys):
    restart = ia_marl.Learner.restart

    def ruin_seed_0(self):
        restart(self)
        self.agents.critic.flat[0] = torch.nan

    run("ia_marl", f"--env-id {env_id} --run-dir healthy")
    monkeypatch.setattr(ia_marl.Learner, "restart", ruin_seed_0)
    assert refused(run("ia_marl", f"--env-id {env_id} --run-dir a"), "Seeds [0] diverged")
    assert "seed 0" in capsys.readouterr().err and summary("a")["diverged"] == [0]
    assert summary("a")["eval"] == {name: [None, values[1]] for name, values in summary("healthy")["eval"].items()}
    assert all(x == "nan" for tag, x in table("a")[-2].items() if "/" in tag and "time/" not in tag)


# IA-MARL's experiments


@pytest.mark.parametrize(
    "flags",
    ["--num-pairs 3 --window 0", "--env-id tag --num-predators 1", "--env-id tag --num-predators 5 --critic local"]
    + ["--update-rule all --imputer random", "--window 2 --lose action", "--num-seeds 1 --num-envs 1 --total-timesteps 400"]
    + ["--buffer-size 1 --learning-starts 0", "--fast-matmul --cuda-graphs"],
)
def test_each_variant_trains_and_reports(flags):
    assert run("ia_marl", f"{flags} --run-dir a") == 0
    row, scores = table("a")[-1], summary("a")["eval"]
    assert all(math.isfinite(x) for x in scores["return"] + scores["imputation_rmse"]) and float(row["charts/updates"]) > 5
    assert all(float(row[f"time/{part}"]) > 0 for part in ("sampling", "learning", "imputing", "imputer_training"))
    assert 0.4 < float(next(x for tag, x in row.items() if tag.startswith("usable_share/"))) <= 1


def test_tag_is_scored_against_fixed_opponents_that_do_not_touch_training(full_episodes):
    tag = "--env-id tag --eval-episodes 40"
    run("ia_marl", f"{tag} --p-missing 0 --seed 2 --run-dir maddpg")
    run("ia_marl", f"{tag} --p-missing 0 --seed 3 --critic local --hidden-size 12 --run-dir ddpg")
    run("ia_marl", f"{tag} --run-dir alone")
    with at_tick(5, lambda: signal.raise_signal(signal.SIGTERM)):
        run("ia_marl", f"{tag} --against maddpg ddpg --run-dir a")
    assert refused(run("ia_marl", f"{tag} --against a"), "have not finished")
    assert run("ia_marl", f"{tag} --against maddpg ddpg --run-dir a --resume") == 0
    ours, *theirs = map(ia_marl.load_agents, ("a", "maddpg", "ddpg"))
    assert torch.equal(ours.actor.flat, ia_marl.load_agents("alone").actor.flat)
    scores, _ = ia_marl.evaluate(ours, theirs, 40, seed=envs.TEST_SEED)
    assert all(summary("a")["eval"][name] == scores[name].tolist() for name in ("predator_return", "prey_return"))
    assert table("a")[-1]["eval/prey_return"] != table("alone")[-1]["eval/prey_return"]
    for flags in "--num-seeds 3", "--num-predators 4":
        assert refused(run("ia_marl", f"{tag} {flags} --against maddpg"), flags.split()[0])


def test_the_speaker_learns_three_messages_and_the_listener_needs_them(full_episodes):
    args = ia_marl.Args(run_dir="a", total_timesteps=60_000, eval_every=60_000, num_envs=40, learning_rate=0.01)
    assert ia_marl.train(args)["eval"]["return"][0] > -10  # ignoring messages scores -13.7 at best
    agents, env = ia_marl.load_agents("a"), envs.SpeakerListener(500)

    def score(scramble):
        order = torch.randperm(500) if scramble else torch.arange(500)
        return (
            envs.play(env, lambda obs: torch.stack([agents.act(obs)[0, :, order], agents.act(obs)[1]])).rewards.sum(1).mean()
        )

    obs = torch.zeros(2, 11, 3)
    obs[0, :3] = 0.15 + 0.5 * torch.eye(3)
    assert torch.pdist(agents.act(obs)[0].T).min() > 0.5
    assert score(scramble=True) < -13 and score(scramble=False) > -10


# Copies and examples


def test_the_files_that_the_readme_lists_are_enough(script, full_episodes):
    (files,) = re.findall(rf"^cp ({script}\.py .*) my_project/$", (ROOT / "README.md").read_text(), re.MULTILINE)
    for name in files.split():
        shutil.copy(ROOT / name, name)
    Path("wandb.py").touch()  # so that an import of it would show, installed or not
    default_imputer = words(
        script, "--run-dir a --total-timesteps 125 --num-seeds 1" + " --p-missing 0" * (script != "ia_marl")
    )
    command = [sys.executable, "-X", "importtime", f"{script}.py", *default_imputer]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    # An installed copy of the project would supply a missing file, so look at what was imported.
    imported = {line.split()[-1] + ".py" for line in done.stderr.splitlines() if line.startswith("import time")}
    assert imported & {path.name for path in ROOT.glob("*.py")} == set(files.split()[1:])
    assert "wandb.py" not in imported and summary("a")["eval"]["return"]


@pytest.mark.parametrize("module, flags", [("imputers", "--imputer mean"), ("zoo", "--env-id mpe2.simple_spread_v4")])
def test_a_copy_says_which_file_a_flag_needs(module, flags, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert refused(run("ia_marl", flags), f"copy {module}.py")
