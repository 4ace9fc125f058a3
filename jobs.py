"""Carry out the list of runs that run_all.sh prints, on this machine or on Slurm, and then plot them.

    OUT/PROTOCOL/NAME/    a run folder; once it has finished, policy.pt replaces its far larger checkpoint
    OUT/PROTOCOL/logs/    what each run printed
    OUT/PROTOCOL/         also results.md, curves.csv and figures/, from plot.py

Whether a run is done is read from its folder alone, so the list can be stopped and started again at any point.
"""

import dataclasses
import json
import multiprocessing.forkserver
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import tyro

import baselines_offpolicy
import baselines_onpolicy
import envs
import ia_marl
import informarl
import play
import runlog
from runlog import UserError

GB_PER_JOB = 5  # ten seeds of tag with five predators, the largest run of the list


@dataclasses.dataclass
class Args:
    """Read lines of NAME SCRIPT FLAGS: the runs to do, an empty line, and all runs. Call this through run_all.sh."""

    protocol: str
    """the subfolder of --out that holds the runs"""
    out: Path = Path("runs/all")
    """where runs, figures and tables go"""
    jobs: int | None = None
    """runs at once"""
    slurm: bool = False
    """submit job arrays in place of running here"""
    dry_run: bool = False
    """list what is left to do, and stop"""
    task: int | None = None
    """within a Slurm job: do this line alone, or with -1 only the report"""
    cuda = fast_matmul = False  # no flags: each run has its own


class Job(NamedTuple):
    name: str
    script: str
    flags: list[str]

    def settings(self) -> Any:
        """Its flags as its script parses them today, defaults included."""
        said = dict(zip(self.flags, self.flags[1:], strict=False))
        recipe, schemas = said.get("--recipe", "tuned"), {"ia_marl": ia_marl.Args, "play": play.Args}
        if self.script.startswith("baselines"):
            module: Any = baselines_onpolicy if self.script == "baselines_onpolicy" else baselines_offpolicy
            return tyro.cli(module.flags(said["--algo"], recipe), args=self.flags)
        return tyro.cli(schemas.get(self.script, informarl.RECIPES[recipe]), args=self.flags)

    def inputs(self) -> list[str]:
        """The runs that must finish first: its opponents, or the run that it tests."""
        return [flag.removesuffix("/policy.pt") for flag in self.flags if flag.endswith("/policy.pt")]

    def fingerprint(self, root: Path) -> str:
        """Other opponents under the same name would have other scores."""
        return str([json.loads((root / name / "summary.json").read_text())["eval"] for name in self.inputs()])


def own_state(job: Job, root: Path) -> str:
    folder = root / job.name
    if job.script == "play":
        tested = Path(f"{folder}.json")
        return "done" if tested.exists() and json.loads(tested.read_text())["flags"] == job.flags else "to do"
    if not (folder / "args.json").exists() or not (text := (folder / "args.json").read_text()):
        return "to do"
    args = job.settings()
    old = {name: value for name, value in json.loads(text).items() if hasattr(args, name)}
    if changed := runlog.differences(old, args, extending=False):
        return f"its folder has other settings ({changed}). Move it away, or choose another --out."
    if job.inputs() and (root / f"{job.name}.opponents").read_text() != job.fingerprint(root):
        return "it was scored against other opponents. Move its folder away."
    if not (folder / "summary.json").exists():
        return "to do"
    if diverged := json.loads((folder / "summary.json").read_text())["diverged"]:
        return f"seeds {diverged} diverged."
    return "done" if (folder / "policy.pt").exists() else "to do"


def states(jobs: list[Job], root: Path) -> dict[str, str]:
    """Each job is done, to do, or waiting for its inputs; any other text says why it cannot be run."""
    found: dict[str, str] = {}
    for job in sorted(jobs, key=Job.inputs):
        try:
            found[job.name] = own_state(job, root) if all(found[name] == "done" for name in job.inputs()) else "waiting"
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            found[job.name] = f"a file of its run is damaged or gone ({error}). Move its folder away."
    return found


def seconds(job: Job) -> float:
    """On one core of the machine of docs/speed.md, to within a factor of two."""
    args = job.settings()
    if job.script == "play":
        return 1 + args.episodes * args.num_agents / 1000
    if job.script != "ia_marl":
        slower = 2 if job.script != "informarl" or args.gru else 1
        per_step = 50e-6 * args.num_agents * slower * (4 if args.recipe == "paper" else 1)
        return 1 + args.num_seeds * args.total_timesteps * per_step
    N = args.num_predators + 1 if args.env_id == "tag" else 2 * args.num_pairs
    period = args.update_every or 100 / float(envs.Link.from_flags(args, N).usable_share(args.update_rule)[0])
    learnt = args.p_missing > 0 and args.update_rule != "drop" and args.imputer in ("gain", "residual")
    per_step = (0.7e-3 if args.fast_matmul else 1.4e-3) * N * N / period + (2e-6 + 6e-6 * learnt) * N
    pretraining = learnt * ia_marl.pretraining_length(args) * envs.EPISODE_LENGTH
    return 1 + args.num_seeds * (args.total_timesteps + pretraining) * per_step


def log_of(job: Job, root: Path) -> Path:
    return root / "logs" / f"{job.name.replace('/', '_')}.log"


def work(job: Job, root: Path) -> None:
    """Become the job's script, as if a user had typed its command in `root`."""
    with log_of(job, root).open("a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    os.chdir(root)
    if job.script == "play":
        sys.argv = ["play.py", *job.flags]

        def score(args: play.Args) -> None:
            with runlog.replacing(Path(f"{job.name}.json")) as file:
                json.dump({"flags": job.flags, "eval": play.score(args)}, file)

        return runlog.cli(score, play.Args)
    if job.inputs():
        (root / f"{job.name}.opponents").write_text(job.fingerprint(root))
    sys.argv = [job.script, *job.flags, "--run-dir", job.name, "--resume"]
    runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    # Replay buffers would fill some 200 GB over the whole list. What play.py and --against read is kept.
    saved = runlog.load_checkpoint(job.name)
    for tensors in saved["state"].get("learners") or [saved["state"]["learner"]]:
        for name in [name for name in tensors if not name.startswith(("actor.", "agents."))]:
            del tensors[name]
    with runlog.replacing(Path(job.name, "policy.pt"), "wb") as file:
        torch.save(saved, file)
    Path(job.name, "checkpoint.pt").unlink()


def run_here(stages: list[list[Job]], jobs: list[Job], root: Path, at_once: int) -> None:
    """Each job is a process of its own, so a crash ends only that one. They fork from one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "scipy.optimize", "tyro"])
    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        stopping.set()
        for child in multiprocessing.active_children():  # each saves a checkpoint before it ends
            child.terminate()

    def run(job: Job) -> None:
        if not stopping.is_set():
            (child := context.Process(target=work, args=(job, root))).start()
            if stopping.is_set():  # the signal came while it was starting
                child.terminate()
            child.join()
            print(f"{'stopped' if stopping.is_set() else 'FAILED' if child.exitcode else 'done':<8}{job.name}", flush=True)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server inherits this, so Ctrl-C cannot break its imports
    multiprocessing.forkserver.ensure_running()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    with ThreadPoolExecutor(at_once) as pool:
        for stage in filter(None, stages):
            now = states(jobs, root)
            list(pool.map(run, [job for job in stage if now[job.name] == "to do"]))
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    if stopping.is_set():
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(130)


def submit(stages: list[list[Job]], jobs: list[Job], text: str, args: Args, root: Path) -> None:
    """One array for each stage, and then the report. A pre-empted task is requeued, and resumes from its checkpoint."""
    with tempfile.NamedTemporaryFile("w", dir=root / "logs", prefix="list_", suffix=".txt", delete=False) as listing:
        listing.write(text)
    command = shlex.join([sys.executable, str(Path(__file__).resolve()), "--protocol", args.protocol, f"--out={root.parent}"])
    after: list[str] = []
    for stage in *filter(None, stages), []:
        task = "$SLURM_ARRAY_TASK_ID" if stage else "-1"
        # These are directives and not options, so that SBATCH_MEM_PER_NODE and its like can override them.
        script = f"#!/bin/sh\n#SBATCH --job-name=run_all --requeue --mem={GB_PER_JOB}G --open-mode=append\n"
        script += f"OMP_NUM_THREADS=1 exec {command} --task={task} < {shlex.quote(listing.name)}\n"
        array = ["--array=" + ",".join(str(jobs.index(job)) for job in stage)] if stage else []
        sbatch = ["sbatch", "--parsable", f"--chdir={root / 'logs'}", *array, *after]
        done = subprocess.run(sbatch, input=script, text=True, capture_output=True, check=False)
        if done.returncode:
            raise UserError(f"sbatch refused the job: {' '.join(done.stderr.split())} Set SBATCH_ variables to suit.")
        number = done.stdout.strip().split(";")[0]
        after = [f"--dependency=afterany:{number}"]
        print(f"Submitted job {number}: " + (f"{len(stage)} runs" if stage else f"the report, {root}/logs/slurm-{number}.out"))


def report(jobs: list[Job], everything: list[Job], root: Path) -> None:
    """Plot all that has finished, in this call or an earlier one. Then name each job of this call that has not."""
    now, failures = states(everything, root), []
    for job in jobs:
        if (why := now[job.name]) == "to do":
            lines = log_of(job, root).read_text(errors="replace").splitlines() if log_of(job, root).exists() else []
            why = f"{lines[-1] if lines else 'it did not finish'} (see {log_of(job, root)})"
        if why != "done":
            failures.append(f"{job.name}: " + (f"it needs {' and '.join(job.inputs())}." if why == "waiting" else why))
    if folders := [str(root / job.name) for job in everything if now[job.name] == "done" and job.script != "play"]:
        import plot

        for earlier in root / "curves.csv", *root.glob("figures/*.png"):  # they may show runs that no longer count
            earlier.unlink(missing_ok=True)
        plot.main(plot.Args(tuple(folders), root))
    if failures:
        sys.exit("\n  ".join([f"{len(failures)} of {len(jobs)} runs failed:", *failures]))


def parse(text: str) -> list[Job]:
    lines = dict.fromkeys(tuple(line.split()) for line in text.splitlines() if line.strip())
    return [Job(name, script.removesuffix(".py"), flags) for name, script, *flags in lines]


def main(args: Args) -> None:
    runlog.require(args, "jobs", "above 0", lambda x: x > 0)
    if args.slurm and not shutil.which("sbatch"):
        raise UserError("--slurm needs Slurm's sbatch, which is not on the PATH. Leave it out to run here.")
    text, root = sys.stdin.read(), args.out.expanduser().resolve() / args.protocol
    jobs, everything = parse(text.split("\n\n")[0]), parse(text)
    if args.task == -1:
        return report(jobs, everything, root)
    if args.task is not None:
        job = jobs[args.task]
        if states([x for x in everything if x.name in (job.name, *job.inputs())], root)[job.name] == "to do":
            work(job, root)
        return
    now = states(jobs, root)
    cost = {job.name: seconds(job) for job in jobs if now[job.name] in ("to do", "waiting")}
    todo = sorted((job for job in jobs if job.name in cost), key=lambda job: -cost[job.name])  # the cores then end together
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    by_memory = max(1, int(psutil.virtual_memory().available / 1e9 / GB_PER_JOB))
    at_once = args.jobs or min(cores, by_memory, 4 if torch.cuda.is_available() else cores)
    minutes = max([sum(cost.values()) / (len(jobs) if args.slurm else at_once), *cost.values()]) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes:.1f} minutes"
    where = "once Slurm runs them all at once" if args.slurm else f"with {at_once} at once"
    print(f"{len(todo)} of {len(jobs)} runs to do, in {root}. On CPU cores that takes about {duration}, {where}.", flush=True)
    for name in (name for name, why in now.items() if name not in cost and why != "done"):
        print(f"Skipping {name}: {now[name]}", flush=True)
    if args.dry_run:
        return print("\n".join(f"{job.name}: python {job.script}.py {' '.join(job.flags)}" for job in todo))
    (root / "logs").mkdir(parents=True, exist_ok=True)
    stages = [[job for job in todo if bool(job.inputs()) == waiting] for waiting in (False, True)]
    if args.slurm:
        return submit(stages, jobs, text, args, root)
    run_here(stages, jobs, root, at_once)
    report(jobs, everything, root)


if __name__ == "__main__":
    runlog.cli(main, Args)
