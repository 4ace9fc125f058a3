"""run_all.sh: carry out the experiments, on this machine or on Slurm, and then plot them.

    OUT/PROTOCOL/NAME/    a run folder; once it has finished, policy.pt replaces its far larger checkpoint
    OUT/PROTOCOL/logs/    what each run printed
    OUT/PROTOCOL/         also results.md, curves.csv and figures/

Whether a run is done is read from its folder alone, so the list can be stopped and started again at any point.
"""

import dataclasses
import json
import math
import multiprocessing.forkserver
import os
import queue
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import psutil
import torch
import tyro

import envs
import ia_marl
import play
import runlog
from reproduce import experiments
from reproduce.experiments import Job
from runlog import UserError

# The states of a job. Any other text says why it cannot be run.
DONE = "done"
TO_DO = "to do"
WAITING = "waiting"  # for the runs that it needs

ONLY_HELP = f"experiments to run, parted by commas (default: all): {', '.join(experiments.EXPERIMENTS)}"


@dataclasses.dataclass
class Args:
    """Reproduce both papers, then draw every figure and table (docs/reproducing.md)."""

    quick: bool = False
    """a smoke run of everything, in minutes"""
    few_seeds: bool = False
    """three seeds where ten are slow"""
    only: Annotated[list[str], tyro.conf.UseAppendAction, tyro.conf.arg(help=ONLY_HELP)] = dataclasses.field(
        default_factory=list
    )
    out: Path = Path("runs/all")
    """where runs, figures and tables go"""
    skip: Path | None = None
    """a curves.csv; runs that it holds with the same settings are not made again"""
    jobs: int | None = None
    """runs at once (default: one for each core, if memory allows)"""
    fast_matmul: bool = False
    """train MADDPG in bfloat16"""
    slurm: bool = False
    """submit job arrays in place of running here"""
    dry_run: bool = False
    """list what is left to do, and stop"""


# What is left to do


def log_of(job: Job, root: Path) -> Path:
    return root / "logs" / (job.name.replace("/", "_") + ".log")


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

    if not (folder / "summary.json").exists():
        return TO_DO
    summary = json.loads((folder / "summary.json").read_text())
    if summary["diverged"]:
        return f"seeds {summary['diverged']} diverged."
    if summary.get("test_seed") != envs.TEST_SEED:
        return "it was scored on other episodes than the fixed test. Move its folder away."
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


def not_in_table(jobs: list[Job], table: Path) -> list[Job]:
    """The jobs whose results the table lacks, and the runs that those need."""
    from reproduce import curves  # only here, or each job's process would import SciPy

    results = curves.read([table])

    def is_held(job: Job) -> bool:
        run, _, test = job.name.partition("/")  # a test is named RUN/tested15
        if run not in results or curves.FIXED_TEST not in results[run].final:
            return False
        if test:
            return f"{test}/return" in results[run].final and is_held(by_name[run])
        flags = dict(results[run].settings or {})
        flags.pop("code", None)
        if flags.pop("script", None) != job.script:
            return False
        return not runlog.differences(flags, job.settings(), extending=False)

    by_name = {job.name: job for job in jobs}
    missing = [job for job in jobs if not is_held(job)]
    needed = {name for job in missing for name in job.inputs()}
    return [job for job in jobs if job in missing or job.name in needed]


# What a job needs


def rough_seconds(job: Job) -> float:
    """A rule of thumb for one core of the machine of docs/speed.md: a step costs some microseconds for each agent."""
    args = job.settings()
    if isinstance(args, play.Args):
        return 1 + args.episodes * (args.num_agents or 1) / 1000
    steps = int(args.total_timesteps or 0)  # experiments.py states the length of every IA-MARL run
    if isinstance(args, ia_marl.Args):
        agents = args.num_predators + 1 if args.env_id == "tag" else 2 * args.num_pairs
        microseconds = 14 * agents**1.55  # each critic reads every agent
        if args.lossy and args.imputer not in ia_marl.WITHOUT_NETWORK and args.update_rule != "drop":
            microseconds += 10 * agents
        if args.recipe == "paper":
            microseconds *= 1.3
        steps += (args.pretrain_episodes or 0) * envs.EPISODE_LENGTH
    else:
        microseconds = 50 * args.num_agents
        if args.gru or job.script != "informarl":
            microseconds *= 2
        if args.recipe == "paper":
            microseconds *= 4
    return 1 + args.num_seeds * steps * microseconds / 1e6


def gigabytes(job: Job) -> int:
    """The memory to set aside for a job. Beyond torch and the networks, that is its replay buffer."""
    args = job.settings()
    replay = 0.0
    if isinstance(args, ia_marl.Args):
        world, _ = ia_marl.make_env(args, 1)
        smallest = ia_marl.Replay(1, 1, len(world.names), max(world.obs_sizes), max(world.action_sizes))
        bytes_per_row = smallest.rows[0].nbytes + smallest.usable[0].nbytes + smallest.queue[0].nbytes
        rows = ia_marl.replay_capacity(args, world, int(args.total_timesteps or 0), ia_marl.pretraining_length(args))
        replay = args.num_seeds * rows * bytes_per_row / 1e9
    elif job.script == "baselines_offpolicy" and not isinstance(args, play.Args):
        replay = 0.018 * args.num_seeds * args.num_agents**2  # every agent stores what it reads of every other
    return math.ceil(1.5 + 1.1 * replay)


# Doing one job


def work(job: Job, root: Path, gpu: str | None = None) -> None:
    """Become the job's script, as if a user had typed its command in `root`."""
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    with log_of(job, root).open("a") as log:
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
    sys.argv = [job.script, *job.flags, "--run-dir", job.name, "--resume"]
    runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    keep_only_policy(root / job.name)


def keep_only_policy(folder: Path) -> None:
    """Replay buffers would fill over 100 GB across the whole list. Keep what play.py and --against read."""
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


def gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[:count]
    return [str(number) for number in range(count)]


def run_here(stages: list[list[Job]], jobs: list[Job], root: Path, at_once: int) -> None:
    """Each job is a process of its own, so a crash ends only that one. They fork from one that has imported torch."""
    context = multiprocessing.get_context("forkserver")
    slow_imports = ["runlog"]
    if any(job.script != "ia_marl" for job in jobs):
        slow_imports += ["scipy.optimize"]  # for navigation's matching
    context.set_forkserver_preload(slow_imports)
    stopping = threading.Event()

    # There is a seat for each job that may run at once, and the seats are dealt out among the GPUs.
    devices: list[str | None] = [*gpus()] or [None]
    seats: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for seat in range(at_once):
        seats.put(devices[seat % len(devices)])

    def stop(number: int, frame: object) -> None:
        stopping.set()
        for child in multiprocessing.active_children():
            child.terminate()  # it saves a checkpoint before it ends

    def run(job: Job) -> None:
        if stopping.is_set():
            return
        gpu = seats.get()
        child = context.Process(target=work, args=(job, root, gpu))
        child.start()
        if stopping.is_set():  # the signal came while it was starting
            child.terminate()
        child.join()
        seats.put(gpu)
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


# A Slurm task. The settings are directives and not options, so that SBATCH_TIMELIMIT and its like can override them.
# Slurm requeues a task that is pre-empted, but not one that runs out of time. So two minutes before its limit the task
# gets the signal USR1, has its run save a checkpoint, and requeues itself.
TASK = """#!/bin/sh
#SBATCH --job-name=run_all --mem={gigabytes}G --time={minutes} --signal=B:USR1@120 --requeue --open-mode=append
export OMP_NUM_THREADS=1 PYTHONPATH={project}"${{PYTHONPATH:+:$PYTHONPATH}}"
{command} &
run=$!
trap 'kill $run; wait $run; scontrol requeue $SLURM_JOB_ID' USR1
trap 'wait $run' TERM
wait $run
"""


def minutes(job: Job) -> int:
    """A time limit with room for a slow node. It is at most four hours, which few partitions refuse."""
    needed = 5 + 2 * rough_seconds(job) / 60
    return next((limit for limit in (15, 60) if needed <= limit), 240)


def submit(stages: list[list[Job]], jobs: list[Job], all_jobs: list[Job], root: Path) -> None:
    """Stage by stage, one Slurm array for each size of job. Then the report."""
    with tempfile.NamedTemporaryFile("w", dir=root / "logs", prefix="list_", suffix=".json", delete=False) as file:
        json.dump([jobs, all_jobs], file)
    project = shlex.quote(str(Path(__file__).resolve().parents[1]))
    start = "import sys; from reproduce import jobs; jobs.task(*sys.argv[1:])"
    command = shlex.join([sys.executable, "-P", "-c", start, file.name])

    def sbatch(number: str, gigabytes: int, minutes: int, options: list[str]) -> str:
        """Submit one job, and return its number."""
        script = TASK.format(gigabytes=gigabytes, minutes=minutes, project=project, command=f"{command} {number}")
        call = ["sbatch", "--parsable", f"--chdir={root / 'logs'}", *options]
        answer = subprocess.run(call, input=script, text=True, capture_output=True, check=False)
        if answer.returncode != 0:
            reason = " ".join(answer.stderr.split())
            raise UserError(f"sbatch refused the job: {reason} Set SBATCH_ variables to suit.")
        return answer.stdout.strip().split(";")[0]  # it prints NUMBER or NUMBER;CLUSTER

    after: list[str] = []
    for stage in stages:
        by_size = defaultdict(list)
        for job in stage:
            by_size[gigabytes(job), minutes(job)].append(str(jobs.index(job)))
        arrays = []
        for (memory, time), numbers in by_size.items():
            arrays.append(sbatch("$SLURM_ARRAY_TASK_ID", memory, time, [f"--array={','.join(numbers)}", *after]))
            print(f"Submitted job {arrays[-1]}: {len(numbers)} runs of {memory} GB and {time} minutes")
        after = [f"--dependency=afterany:{':'.join(arrays)}"]
    number = sbatch("report", 2, 15, after)
    print(f"Submitted job {number}: the report, {root}/logs/slurm-{number}.out")


def task(listing: str, number: str) -> None:
    """Within a Slurm job: do that job of the submitted list, or write the report."""
    root = Path(listing).parents[1]
    jobs, all_jobs = ([Job(*job) for job in part] for part in json.loads(Path(listing).read_text()))
    if number == "report":
        finish(jobs, all_jobs, root)
        return
    job = jobs[int(number)]
    inputs = [other for other in all_jobs if other.name in job.inputs()]
    if states([job, *inputs], root)[job.name] == TO_DO:
        work(job, root)


def why_not_done(job: Job, state: str, root: Path) -> str:
    if state == WAITING:
        return f"it needs {' and '.join(job.inputs())}."
    if state != TO_DO:
        return state
    # It failed, and the last line that it printed says why.
    log = log_of(job, root)
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    last_line = lines[-1] if lines else "it did not finish"
    return f"{last_line} (see {log})"


def finish(jobs: list[Job], all_jobs: list[Job], root: Path) -> None:
    """Plot all that has finished, in this call or an earlier one. Then name each job of this call that has not."""
    from reproduce import report  # only here, or each job's process would import matplotlib

    state = states(all_jobs, root)
    folders = [root / job.name for job in all_jobs if state[job.name] == DONE and job.script != "play"]
    if folders:
        for earlier in root.glob("figures/*.png"):  # they may show runs that no longer count
            earlier.unlink()
        # The folders say what our runs gave. The earlier table is read for any rows that the user has added.
        report.write([*root.glob("curves.csv"), *folders], root, outdated=set(state))

    failed = [job for job in jobs if state[job.name] != DONE]
    if failed:
        message = f"{len(failed)} of {len(jobs)} runs failed:"
        for job in failed:
            message += f"\n  {job.name}: {why_not_done(job, state[job.name], root)}"
        sys.exit(message)


def room_for(jobs: list[Job]) -> int:
    """How many of these jobs this machine can run at once, even if they are the largest."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    free = psutil.virtual_memory().available / 1e9
    largest_first = sorted(map(gigabytes, jobs), reverse=True)
    room = min(cores, sum(total <= free for total in accumulate(largest_first)))
    if gpus():
        room = min(room, 4 * len(gpus()))
    return max(room, 1)


def duration(seconds: list[float], at_once: int) -> str:
    """In words, how long these jobs take: their share for each core, but no less than the longest."""
    minutes = max([sum(seconds) / at_once, *seconds]) / 60
    if minutes > 90:
        return f"{minutes / 60:.1f} hours"
    return f"{minutes:.1f} minutes"


def carry_out(jobs: list[Job], all_jobs: list[Job], root: Path, args: Args) -> None:
    """Do the chosen `jobs`. The report also shows any others that an earlier call has finished."""
    # Say what is left. The longest jobs go first, so that the cores end together.
    state = states(jobs, root)
    left = [job for job in jobs if state[job.name] in (TO_DO, WAITING)]
    seconds = {job.name: rough_seconds(job) for job in left}
    left.sort(key=lambda job: seconds[job.name], reverse=True)
    at_once = args.jobs or room_for(left)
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
        submit(stages, jobs, all_jobs, root)
        return
    if stages:
        run_here(stages, jobs, root, at_once)
    finish(jobs, all_jobs, root)


def main(args: Args) -> None:
    runlog.require(args, "jobs", "above 0", lambda x: x > 0)
    if args.slurm and not shutil.which("sbatch"):
        raise UserError("--slurm needs Slurm's sbatch, which is not on the PATH. Leave it out to run here.")
    chosen = [name for value in args.only for name in value.replace(",", " ").split() or [value]]
    for name in chosen:
        if name not in experiments.EXPERIMENTS:
            raise UserError(f"There is no experiment {name!r}. Choose from: {', '.join(experiments.EXPERIMENTS)}.")

    name = "full"
    if args.few_seeds:
        name = "few-seeds"
    if args.quick:
        name = "quick"
    protocol = experiments.PROTOCOLS[name]._replace(fast_matmul=args.fast_matmul)
    all_jobs = experiments.jobs_of(experiments.EXPERIMENTS, protocol)
    jobs = experiments.jobs_of(chosen, protocol) if chosen else all_jobs
    if args.skip is not None:
        asked = len(jobs)
        jobs = not_in_table(jobs, args.skip)
        print(f"{args.skip} already holds {asked - len(jobs)} of {asked} runs.")
    carry_out(jobs, all_jobs, args.out.expanduser().resolve() / name, args)


if __name__ == "__main__":
    runlog.cli(main, Args)
