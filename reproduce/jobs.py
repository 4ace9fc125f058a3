"""Carry out the list of runs that run_all.sh prints, on this machine or on Slurm, and then plot them.

    OUT/PROTOCOL/NAME/    a run folder; once it has finished, policy.pt replaces its far larger checkpoint
    OUT/PROTOCOL/logs/    what each run printed
    OUT/PROTOCOL/         also results.md, curves.csv and figures/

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
from typing import NamedTuple

import psutil
import torch
import tyro

import baselines_offpolicy
import baselines_onpolicy
import ia_marl
import informarl
import play
import runlog
from runlog import UserError

GB_PER_JOB = 5  # ten seeds of tag with five predators, the largest run of the list

# The states of a job. Any other text says why it cannot be run.
DONE = "done"
TO_DO = "to do"
WAITING = "waiting"  # for the runs that it needs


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


class Job(NamedTuple):
    """One line of the list. It trains a run, or, if its script is play, tests a finished one."""

    name: str
    script: str
    flags: list[str]

    def value_of(self, flag: str, default: str = "") -> str:
        if flag not in self.flags:
            return default
        return self.flags[self.flags.index(flag) + 1]

    def settings(self) -> ia_marl.Args | informarl.Args | play.Args:
        """Its flags as its script parses them today, defaults included."""
        recipe = self.value_of("--recipe", "tuned")
        schema: type[ia_marl.Args | informarl.Args | play.Args]
        if self.script == "play":
            schema = play.Args
        elif self.script == "ia_marl":
            schema = ia_marl.RECIPES[recipe]
        elif self.script == "informarl":
            schema = informarl.RECIPES[recipe]
        elif self.script == "baselines_onpolicy":
            schema = baselines_onpolicy.flags(self.value_of("--algo"), recipe)
        else:
            schema = baselines_offpolicy.flags(self.value_of("--algo"), recipe)
        return tyro.cli(schema, args=self.flags)

    def inputs(self) -> list[str]:
        """The runs that must finish first: its opponents, or the run that it tests."""
        return [flag.removesuffix("/policy.pt") for flag in self.flags if flag.endswith("/policy.pt")]

    def fingerprint(self, root: Path) -> str:
        """The scores of its inputs. Other opponents under the same names would have other scores."""
        scores = []
        for name in self.inputs():
            summary = json.loads((root / name / "summary.json").read_text())
            scores.append(summary["eval"])
        return str(scores)

    def log(self, root: Path) -> Path:
        return root / "logs" / (self.name.replace("/", "_") + ".log")


def parse(text: str) -> list[Job]:
    """The jobs of a list, in its order. A line that comes twice counts once."""
    jobs = []
    for line in text.splitlines():
        if line.strip():
            name, script, *flags = line.split()
            job = Job(name, script.removesuffix(".py"), flags)
            if job not in jobs:
                jobs.append(job)
    return jobs


# What is left to do


def state_of(job: Job, root: Path) -> str:
    """The state of a job whose inputs are done."""
    if job.script == "play":
        scores = root / f"{job.name}.json"
        if scores.exists() and json.loads(scores.read_text())["flags"] == job.flags:
            return DONE
        return TO_DO

    folder = root / job.name
    stored = runlog.read_args(folder)
    if not stored:  # it never began; if something else is in its folder, the script will refuse it
        return TO_DO
    args = job.settings()
    stored_flags = {name: value for name, value in stored.items() if hasattr(args, name)}
    changed = runlog.differences(stored_flags, args, extending=False)
    if changed:
        return f"its folder has other settings ({changed}). Move it away, or choose another --out."
    if job.inputs() and (root / f"{job.name}.opponents").read_text() != job.fingerprint(root):
        return "it was scored against other opponents. Move its folder away."

    if not (folder / "summary.json").exists():
        return TO_DO
    diverged = json.loads((folder / "summary.json").read_text())["diverged"]
    if diverged:
        return f"seeds {diverged} diverged."
    return DONE if (folder / "policy.pt").exists() else TO_DO


def states(jobs: list[Job], root: Path) -> dict[str, str]:
    """The state of each job, by its name."""
    state: dict[str, str] = {}
    for job in sorted(jobs, key=Job.inputs):  # those without inputs come first
        if any(state.get(name) != DONE for name in job.inputs()):
            state[job.name] = WAITING
            continue
        try:
            state[job.name] = state_of(job, root)
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            state[job.name] = f"a file of its run is damaged or gone ({error}). Move its folder away."
    return state


def rough_seconds(job: Job) -> float:
    """A rule of thumb for one core of the machine of docs/speed.md: a step costs some microseconds for each agent."""
    args = job.settings()
    if isinstance(args, play.Args):
        return 1 + args.episodes * (args.num_agents or 1) / 1000
    if isinstance(args, ia_marl.Args):
        agents = args.num_predators + 1 if args.env_id == "tag" else 2 * args.num_pairs
        microseconds = 25 * agents
    else:
        microseconds = 50 * args.num_agents
        if args.gru or job.script != "informarl":
            microseconds *= 2
        if args.recipe == "paper":
            microseconds *= 4
    steps = args.num_seeds * int(args.total_timesteps or 0)  # run_all.sh states the length of every IA-MARL run
    return 1 + steps * microseconds / 1e6


# Doing one job


def work(job: Job, root: Path) -> None:
    """Become the job's script, as if a user had typed its command in `root`."""
    with job.log(root).open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.chdir(root)

    def store_scores(args: play.Args) -> None:
        scores = play.score(args)
        with runlog.replacing(root / f"{job.name}.json") as file:
            json.dump({"flags": job.flags, "eval": scores}, file)

    if job.script == "play":
        sys.argv = ["play.py", *job.flags]
        runlog.cli(store_scores, play.Args)
        return
    if job.inputs():
        (root / f"{job.name}.opponents").write_text(job.fingerprint(root))
    sys.argv = [job.script, *job.flags, "--run-dir", job.name, "--resume"]
    runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    keep_only_policy(root / job.name)


def keep_only_policy(folder: Path) -> None:
    """Replay buffers would fill some 200 GB over the whole list. Keep what play.py and --against read."""
    saved = runlog.load_checkpoint(folder)
    state = saved["state"]
    learners = state["learners"] if "learners" in state else [state["learner"]]  # navigation has one for each seed
    for tensors in learners:
        for name in list(tensors):
            if not name.startswith(("actor.", "agents.")):
                del tensors[name]
    with runlog.replacing(folder / "policy.pt", "wb") as file:
        torch.save(saved, file)
    (folder / "checkpoint.pt").unlink()


# Doing them all. A stage is a list of jobs that need only the stages before it.


def run_here(stages: list[list[Job]], jobs: list[Job], root: Path, at_once: int) -> None:
    """Each job is a process of its own, so a crash ends only that one. They fork from one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    slow_imports = ["runlog"]
    if any(job.script != "ia_marl" for job in jobs):
        slow_imports += ["torch._dynamo", "scipy.optimize"]  # for navigation's torch.optim, and its matching
    context.set_forkserver_preload(slow_imports)
    stopping = threading.Event()

    def stop(number: int, frame: object) -> None:
        stopping.set()
        for child in multiprocessing.active_children():
            child.terminate()  # it saves a checkpoint before it ends

    def run(job: Job) -> None:
        if stopping.is_set():
            return
        child = context.Process(target=work, args=(job, root))
        child.start()
        if stopping.is_set():  # the signal came while it was starting
            child.terminate()
        child.join()
        outcome = "done" if child.exitcode == 0 else "FAILED"
        if stopping.is_set():
            outcome = "stopped"
        print(f"{outcome:<8}{job.name}", flush=True)

    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server inherits this, so Ctrl-C cannot break it
    multiprocessing.forkserver.ensure_running()
    signal.signal(signal.SIGINT, stop)
    on_terminate = signal.signal(signal.SIGTERM, stop)
    with ThreadPoolExecutor(at_once) as pool:
        for stage in stages:
            state = states(jobs, root)  # a job whose input has failed is still waiting, and is left out
            ready = [job for job in stage if state[job.name] == TO_DO]
            list(pool.map(run, ready))  # wait for them all
    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGTERM, on_terminate)
    if stopping.is_set():
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(130)


def submit(stages: list[list[Job]], jobs: list[Job], listing: str, root: Path) -> None:
    """One Slurm array for each stage, then the report. A pre-empted task is requeued, and resumes from its checkpoint."""
    # Each task starts this module again, with the same list and the number of its own line.
    with tempfile.NamedTemporaryFile("w", dir=root / "logs", prefix="list_", suffix=".txt", delete=False) as file:
        file.write(listing)
    project = shlex.quote(str(Path(__file__).resolve().parents[1]))
    command = [sys.executable, "-P", "-m", "reproduce.jobs", f"--protocol={root.name}", f"--out={root.parent}"]

    def sbatch(task: str, options: list[str]) -> str:
        """Submit one job, and return its number."""
        # The settings are directives and not options, so that SBATCH_MEM_PER_NODE and its like can override them.
        script = f"""#!/bin/sh
#SBATCH --job-name=run_all --requeue --mem={GB_PER_JOB}G --open-mode=append
export OMP_NUM_THREADS=1 PYTHONPATH={project}"${{PYTHONPATH:+:$PYTHONPATH}}"
exec {shlex.join(command)} --task={task} < {shlex.quote(file.name)}
"""
        call = ["sbatch", "--parsable", f"--chdir={root / 'logs'}", *options]
        answer = subprocess.run(call, input=script, text=True, capture_output=True, check=False)
        if answer.returncode != 0:
            reason = " ".join(answer.stderr.split())
            raise UserError(f"sbatch refused the job: {reason} Set SBATCH_ variables to suit.")
        return answer.stdout.strip().split(";")[0]  # it prints NUMBER or NUMBER;CLUSTER

    after: list[str] = []
    for stage in stages:
        lines = ",".join(str(jobs.index(job)) for job in stage)
        number = sbatch("$SLURM_ARRAY_TASK_ID", [f"--array={lines}", *after])
        print(f"Submitted job {number}: {len(stage)} runs")
        after = [f"--dependency=afterany:{number}"]
    number = sbatch("-1", after)
    print(f"Submitted job {number}: the report, {root}/logs/slurm-{number}.out")


def why_not_done(job: Job, state: str, root: Path) -> str:
    if state == WAITING:
        return f"it needs {' and '.join(job.inputs())}."
    if state != TO_DO:
        return state
    # It failed, and the last line that it printed says why.
    log = job.log(root)
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    last_line = lines[-1] if lines else "it did not finish"
    return f"{last_line} (see {log})"


def finish(jobs: list[Job], all_jobs: list[Job], root: Path) -> None:
    """Plot all that has finished, in this call or an earlier one. Then name each job of this call that has not."""
    from reproduce import report  # only here, or each job's process would import matplotlib

    state = states(all_jobs, root)
    folders = [root / job.name for job in all_jobs if state[job.name] == DONE and job.script != "play"]
    if folders:
        for earlier in root / "curves.csv", *root.glob("figures/*.png"):  # they may show runs that no longer count
            earlier.unlink(missing_ok=True)
        report.write(folders, root)

    failed = [job for job in jobs if state[job.name] != DONE]
    if failed:
        message = f"{len(failed)} of {len(jobs)} runs failed:"
        for job in failed:
            message += f"\n  {job.name}: {why_not_done(job, state[job.name], root)}"
        sys.exit(message)


def room_for_jobs() -> int:
    """How many jobs this machine can run at once."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    free_gb = psutil.virtual_memory().available / 1e9
    room = min(cores, int(free_gb / GB_PER_JOB))
    if torch.cuda.is_available():
        room = min(room, 4)
    return max(room, 1)


def duration(seconds: list[float], at_once: int) -> str:
    """In words, how long these jobs take: their share for each core, but no less than the longest."""
    minutes = max([sum(seconds) / at_once, *seconds]) / 60
    if minutes > 90:
        return f"{minutes / 60:.1f} hours"
    return f"{minutes:.1f} minutes"


def main(args: Args) -> None:
    runlog.require(args, "jobs", "above 0", lambda x: x > 0)
    if args.slurm and not shutil.which("sbatch"):
        raise UserError("--slurm needs Slurm's sbatch, which is not on the PATH. Leave it out to run here.")
    root = args.out.expanduser().resolve() / args.protocol
    listing = sys.stdin.read()
    jobs = parse(listing.split("\n\n")[0])  # those of the chosen experiments
    all_jobs = parse(listing)

    # Within a Slurm job.
    if args.task == -1:
        finish(jobs, all_jobs, root)
        return
    if args.task is not None:
        job = jobs[args.task]
        inputs = [other for other in all_jobs if other.name in job.inputs()]
        if states([job, *inputs], root)[job.name] == TO_DO:
            work(job, root)
        return

    # Say what is left. The longest jobs go first, so that the cores end together.
    state = states(jobs, root)
    left = [job for job in jobs if state[job.name] in (TO_DO, WAITING)]
    seconds = {job.name: rough_seconds(job) for job in left}
    left.sort(key=lambda job: seconds[job.name], reverse=True)
    at_once = args.jobs or room_for_jobs()
    if args.slurm:
        estimate = f"{duration(list(seconds.values()), len(jobs))}, once Slurm runs them all at once"
    else:
        estimate = f"{duration(list(seconds.values()), at_once)}, with {at_once} at once"
    print(f"{len(left)} of {len(jobs)} runs to do, in {root}. On CPU cores that takes roughly {estimate}.", flush=True)
    for name, why in state.items():
        if why not in (DONE, TO_DO, WAITING):
            print(f"Skipping {name}: {why}", flush=True)
    if args.dry_run:
        for job in left:
            print(f"{job.name}: python {job.script}.py {' '.join(job.flags)}")
        return

    (root / "logs").mkdir(parents=True, exist_ok=True)
    independent = [job for job in left if not job.inputs()]
    dependent = [job for job in left if job.inputs()]
    stages = [stage for stage in (independent, dependent) if stage]
    if args.slurm:
        submit(stages, jobs, listing, root)
        return
    if stages:
        run_here(stages, jobs, root, at_once)
    finish(jobs, all_jobs, root)


if __name__ == "__main__":
    runlog.cli(main, Args)
