"""The run folder: settings, metrics, progress bar, TensorBoard, checkpoints and the final summary.

args.json       the settings, library versions and git commit
metrics.csv     one row per seed and logging step; TensorBoard and W&B get the mean over seeds
checkpoint.pt   all that --resume and play.py need; replaced atomically
summary.json    speed and the final evaluation; there only once the run has finished
"""

import argparse
import csv
import ctypes
import dataclasses
import errno
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil
import torch
import tyro
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT_VERSION = 1


@dataclasses.dataclass
class RunArgs:
    """The flags that every training script has."""

    seed: int = 1
    """seed of the whole process; the same seed, flags and thread count give the same numbers"""
    num_seeds: int = 1
    """independent runs to train in this process"""
    run_dir: str | None = None
    """where the run is stored (default: a new folder under runs/)"""
    resume: bool = False
    """carry on the run in --run-dir, given the same flags; raise --total-timesteps to extend it"""
    cuda: bool = True
    """use a GPU if there is one"""
    cuda_graphs: bool = False
    """on a GPU, record each step once and replay it"""
    fast_matmul: bool = False
    """compute matrix products in bfloat16 or TF32: up to twice as fast where the processor has them, else slower"""
    checkpoint_seconds: float = 300
    """seconds between checkpoints; Ctrl-C and SIGTERM also write one"""
    track: bool = False
    """send the metrics to Weights & Biases too"""
    wandb_project_name: str = "ia-marl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""


# A resumed run may differ in these, which do not change what is learnt.
MAY_CHANGE = {field.name for field in dataclasses.fields(RunArgs)} - {"seed", "num_seeds", "fast_matmul"}


class UserError(ValueError):
    """Something that the user can put right: the command line shows its message alone."""


def cli(main: Callable[[Any], Any], schema: type) -> None:
    """Parse the flags and run. Bad input and a failing disk end in one line; a bug keeps its traceback."""
    try:
        args: Any = tyro.cli(schema)
        torch.set_flush_denormal(True)  # Adam's moments for a dead ReLU decay into denormals, which slow a CPU down
        if platform.libc_ver()[0] == "glibc":  # it would hand each large tensor back to the system, and fault the next one in
            for option, value in (-4, 0), (-1, 2**31 - 1):  # M_MMAP_MAX and M_TRIM_THRESHOLD
                ctypes.CDLL(None).mallopt(option, value)
        torch.set_float32_matmul_precision("medium" if args.fast_matmul else "highest")
        if args.cuda and torch.cuda.is_available():
            torch.set_default_device("cuda")
            torch.backends.cudnn.allow_tf32 = args.fast_matmul  # or a GRU would use it unasked
        main(args)
    except (UserError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        sys.exit(f"Error: {error}" + ". Free some space, then --resume." * full)
    except torch.OutOfMemoryError:
        sys.exit("Error: the GPU ran out of memory. Lower --num-seeds or --num-envs, or pass --no-cuda.")
    except KeyboardInterrupt:
        sys.exit(130)


def peek(name: str) -> str | None:
    """The value on the command line of a flag that sets the other flags' defaults, and so must be read before them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag(name), nargs="?")
    return getattr(parser.parse_known_args()[0], name)


@contextmanager
def checking_input() -> Iterator[None]:
    """Around set-up code that knows nothing of the command line, a ValueError is the user's to fix."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from error
    except ModuleNotFoundError as error:
        fix = f"Check their spelling, or copy {error.name}.py beside this script, or install it."
        raise UserError(f"These flags need the module {error.name}, which is missing. {fix}") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(args: Any, name: str) -> bool:
    """Whether a flag differs from its default."""
    return getattr(args, name) != getattr(type(args), name)


def differences(old: dict[str, Any], args: Any, extending: bool) -> str:
    """How `args` differs from a run's stored settings, in words. A flag that did not exist then was at its default."""
    new = json.loads(json.dumps(dataclasses.asdict(args)))
    old = json.loads(json.dumps({name: getattr(type(args), name, None) for name in new} | old))
    free = MAY_CHANGE | {"total_timesteps"} if extending and args.total_timesteps > old["total_timesteps"] else MAY_CHANGE
    changed = [name for name in old if name not in free and old[name] != new.get(name)]
    return "; ".join(f"{flag(name)} was {old[name]}, now {new.get(name)}" for name in changed)


def require(args: Any, names: str, wanted: str, holds: Callable[[Any], bool]) -> None:
    """Refuse any of the space-separated flags whose value is set and is not what is `wanted`."""
    for name in names.split():
        value = getattr(args, name)
        if value is not None and not (abs(value) < 2**62 and holds(value)):  # NaN and infinity fail too
            raise UserError(f"{flag(name)} must be {wanted}, not {value}.")


def require_memory(needed: float, fix: str) -> None:
    on_gpu = torch.get_default_device().type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    if needed > free:
        raise UserError(f"This needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {fix}")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A random stream of its own, so that evaluating more or less often cannot change the training."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.get_default_device().type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open(mode, newline=None if "b" in mode else "") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise UserError(f"Could not write {path}: {error.__context__ or error}. Free some space, then --resume.") from error
    finally:
        partial.unlink(missing_ok=True)


def lock(file: IO[Any]) -> None:
    """Keep other processes out of a run folder until `file` is closed. The system lets go even after kill -9."""
    with suppress(ImportError, OSError):  # Windows and some cluster file systems have no flock
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another process is training in {Path(file.name).parent}. Stop it, or wait for it.") from None


def load_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    """Open a run's checkpoint on the CPU, wherever it was written. It holds only tensors and plain values."""
    path = Path(run_dir).expanduser()
    path = next((x for x in (path / "checkpoint.pt", path / "policy.pt") if x.is_file()), path)  # run_all.sh keeps the second
    if not path.is_file():
        raise UserError(f"There is no checkpoint.pt in {run_dir}. Give the folder of a run, such as runs/<name>.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums, and would accept a flipped bit
            intact = archive.testzip() is None
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True) if intact else None
    except PermissionError:
        raise
    except Exception:  # zipfile, zlib and the unpickler each fail in ways of their own
        saved = None
    if not isinstance(saved, dict) or not {"format_version", "script", "args", "state"} <= saved.keys():
        raise UserError(f"{path} is damaged, or is not a checkpoint of this project. Restore it or train again.")
    if saved["format_version"] != FORMAT_VERSION:
        raise UserError(f"{path} has format {saved['format_version']}; this code reads {FORMAT_VERSION}. Update the code.")
    return saved


def progress(saved: dict[str, Any]) -> int:
    """The last logged step of an opened checkpoint. The run has finished once this reaches its --total-timesteps."""
    return max((row["global_step"] for row in saved["rows"] if row["phase"] == "train"), default=0)


def provenance() -> dict[str, Any]:
    here, commit = Path(__file__).parent, None
    if (here / ".git").exists() and shutil.which("git"):  # an installed or copied script has no commit of its own
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(command, cwd=here, capture_output=True, text=True, check=False).stdout.strip()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy")}
    machine = {"device": str(torch.get_default_device()), "threads": torch.get_num_threads()}
    return {"git_commit": commit, "versions": versions | {"python": sys.version.split()[0]}} | machine


def plain(scores: dict[str, Tensor]) -> dict[str, list[float | None]]:
    """One value per seed, fit for JSON, which has no NaN."""
    return {key: [x if math.isfinite(x) else None for x in values.tolist()] for key, values in scores.items()}


class Run:
    """One run folder. Use it as a context manager: inside, Ctrl-C and SIGTERM wait for the next `tick`."""

    def __init__(self, script: str, args: Any, state: Callable[[], dict[str, Any]]) -> None:
        """`state` returns whatever the script needs to carry on. After --resume, `self.restored` is what it last returned."""
        self.args, self.state, self.script = args, state, script
        self.settings = json.loads(json.dumps(dataclasses.asdict(args)))
        self.rows: list[dict[str, Any]] = []
        self.seconds: dict[str, float] = defaultdict(float)  # the time spent in each `timed` part
        self.diverged: list[int] = []
        self.restored: dict[str, Any] | None = None
        self.stop_signal = 0
        require(args, "checkpoint_seconds", "0 or more", lambda x: x >= 0)
        if args.track and importlib.util.find_spec("wandb") is None:
            raise UserError("--track needs Weights & Biases: pip install wandb.")
        if args.run_dir is None:
            if args.resume:
                raise UserError("--resume needs --run-dir, the folder of the run to carry on.")
            Path("runs").mkdir(exist_ok=True)  # the random suffix parts runs that start in the same second
            self.dir = Path(tempfile.mkdtemp("", f"{args.env_id}__{script}__{args.seed}__{int(time.time())}_", "runs"))
            self.dir.chmod(Path("runs").stat().st_mode)
        else:
            self.dir = Path(args.run_dir).expanduser()
            self.dir.mkdir(parents=True, exist_ok=True)
        if args.resume and ((self.dir / "args.json").exists() or (self.dir / "checkpoint.pt").exists()):
            self.restore()
        elif any(self.dir.iterdir()):
            raise UserError(f"{self.dir} is not empty. Choose another --run-dir, or add --resume to carry on a run there.")
        else:
            (self.dir / "args.json").touch(exist_ok=False)  # of two runs racing for one folder, the second stops here

    def restore(self) -> None:
        if not (self.dir / "checkpoint.pt").exists():
            if (self.dir / "summary.json").exists():
                raise UserError(f"{self.dir} has finished and its checkpoint is gone. Choose another --run-dir.")
            # Killed before its first checkpoint, so it starts again. Its logs will go, so be sure that it is this very run.
            text, header = (self.dir / "args.json").read_bytes(), None
            if text or any(self.dir.glob("events.out.tfevents.*")):
                with suppress(ValueError):
                    header = json.loads(text)
                if not isinstance(header, dict) or not {"format_version", "script", "total_timesteps"} <= header.keys():
                    raise UserError(f"{self.dir} is not a run of this project. Choose another --run-dir.")
                self.compare(header["script"], {name: header[name] for name in self.settings if name in header})
            return
        saved = load_checkpoint(self.dir)
        self.compare(saved["script"], saved["args"])
        self.restored, self.rows, self.diverged = saved["state"], saved["rows"], saved["diverged"]
        self.seconds.update(saved["seconds"])
        torch.set_rng_state(saved["rng"])
        if torch.get_default_device().type == "cuda" and saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(saved["cuda_rng"])

    def compare(self, script: str, old: dict[str, Any]) -> None:
        """Refuse to carry on another run than this one. A larger --total-timesteps extends it."""
        if script != self.script:
            raise UserError(f"{self.dir} is a run of {script}.py. Resume it with that script.")
        if changed := differences(old, self.args, extending=True):
            raise UserError(f"Cannot resume {self.dir} with other settings: {changed}. Pass the earlier values.")

    def __enter__(self) -> "Run":
        with ExitStack() as stack:
            self.csv = stack.enter_context((self.dir / "metrics.csv").open("a", newline=""))
            lock(self.csv)
            self.wandb = self.start_wandb() if self.args.track else None
            if self.wandb is not None:
                stack.callback(self.wandb.finish)
            # Whatever can refuse the run has had its say. Only from here on does the folder change.
            with replacing(self.dir / "args.json") as file:
                header = {"format_version": FORMAT_VERSION, "script": self.script}
                json.dump(header | self.settings | provenance(), file, indent=2)
            # The checkpoint holds the log up to itself. Writing both logs anew from it drops whatever came later.
            for stale in [*self.dir.glob("events.out.tfevents.*"), self.dir / "summary.json"]:
                stale.unlink(missing_ok=True)
            self.csv.seek(0)
            self.csv.truncate()
            # On a full disk TensorBoard's thread prints a traceback. The next write raises the same error here.
            stack.callback(setattr, threading, "excepthook", hook := threading.excepthook)
            threading.excepthook = lambda info: None if "tensorboard" in type(info.thread).__module__ else hook(info)
            self.writer = stack.enter_context(SummaryWriter(str(self.dir)))
            self.writer.add_text("hyperparameters", "\n".join(f"    {k}: {v!r}" for k, v in self.settings.items()))
            for k in range(0, len(self.rows), self.args.num_seeds):
                self.write(self.rows[k : k + self.args.num_seeds])
            print(f"{'Resuming' if self.restored else 'Starting'} {self.dir}")
            self.bar = tqdm(total=self.args.total_timesteps, unit="step", unit_scale=True, mininterval=0.5, disable=None)
            stack.callback(self.bar.close)
            for number in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, number, signal.signal(number, self.request_stop))
            self.cleanup = stack.pop_all()
        self.saved_at = time.perf_counter()
        self.started = self.saved_at - self.seconds["total"]
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def start_wandb(self) -> Any:
        import wandb

        where = {"project": self.args.wandb_project_name, "entity": self.args.wandb_entity}
        try:
            run = wandb.init(name=self.dir.name, config=self.settings, dir=self.dir, **where)
        except wandb.Error as error:
            fix = f"Put that right or leave out --track, then add: --resume --run-dir '{self.dir}'"
            raise UserError(f"Weights & Biases did not start: {error} {fix}") from error
        run.define_metric("*", step_metric="global_step")
        return run

    def request_stop(self, number: int, _: object) -> None:
        self.stop_signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        self.seconds[part] += 0  # the log has this column even while the first such part is under way
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[part] += time.perf_counter() - start

    def log(self, step: int, metrics: dict[str, Tensor], phase: str = "train") -> None:
        """Record one value per seed for each metric, and the seconds spent so far."""
        self.seconds["total"] = time.perf_counter() - self.started
        times = {f"time/{part}": seconds for part, seconds in self.seconds.items()}
        values = {name: per_seed.tolist() for name, per_seed in metrics.items()}
        for per_seed, k in itertools.product(values.values(), self.diverged):
            per_seed[k] = math.nan
        rows = [
            {"phase": phase, "global_step": step, "seed": k} | {name: x[k] for name, x in values.items()} | times
            for k in range(self.args.num_seeds)
        ]
        self.rows += rows
        self.write(rows)
        score = f"return={metrics['eval/return'].nanmean():.2f}"
        self.bar.set_postfix_str(score, refresh=False)
        if self.bar.disable:  # output goes to a file, where a bar would be noise
            print(f"{phase} global_step={step} {score}", flush=True)

    def write(self, rows: list[dict[str, Any]]) -> None:
        table = csv.DictWriter(self.csv, list(self.rows[0]))
        if self.csv.tell() == 0:
            table.writeheader()
        table.writerows(rows)
        self.csv.flush()
        step, prefix = rows[0]["global_step"], "" if rows[0]["phase"] == "train" else rows[0]["phase"] + "/"
        means = {prefix + name: torch.tensor([row[name] for row in rows]).nanmean().item() for name in rows[0] if "/" in name}
        for name, mean in means.items():
            self.writer.add_scalar(name, mean, step)
        if self.wandb is not None:
            self.wandb.log(means | {"global_step": step})

    def tick(self, step: int, finite: Tensor, label: str = "") -> None:
        """Call between iterations, with which seeds still have finite losses. Saves or stops when it is time to."""
        self.bar.set_description_str(label, refresh=False)
        self.bar.update(min(step, self.bar.total) - self.bar.n)
        for k, ok in enumerate(finite.tolist()):
            if not ok and k not in self.diverged:
                self.diverged.append(k)
                if len(self.diverged) == self.args.num_seeds:
                    raise UserError(f"The loss is no longer finite. Lower --learning-rate (now {self.args.learning_rate}).")
                self.bar.write(f"The loss of seed {k} is no longer finite. It is left out, and the others go on.", sys.stderr)
        if self.stop_signal or time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()
        if self.stop_signal:
            self.bar.write(f"Stopped and saved. To carry on, add: --resume --run-dir '{self.dir}'", sys.stderr)
            sys.exit(128 + self.stop_signal)

    def save(self) -> None:
        self.seconds["total"] = time.perf_counter() - self.started
        saved = {"format_version": FORMAT_VERSION, "script": self.script, "args": self.settings, "state": self.state()}
        saved |= {"rows": self.rows, "seconds": dict(self.seconds), "diverged": self.diverged, "rng": torch.get_rng_state()}
        saved["cuda_rng"] = torch.cuda.get_rng_state() if torch.get_default_device().type == "cuda" else None
        with replacing(self.dir / "checkpoint.pt", "wb") as file:
            torch.save(saved, file)
        self.saved_at = time.perf_counter()

    def finish(self, steps: float, scores: dict[str, Tensor], yardsticks: dict[str, Tensor]) -> dict[str, Any]:
        """Write and print the summary. `steps` is summed over seeds, and is divided by the time that training took."""
        for values in scores.values():
            values[self.diverged] = torch.nan
        training = sum(seconds for part, seconds in self.seconds.items() if part not in ("total", "evaluating"))
        summary: dict[str, Any] = {"steps_per_second": steps / training, "seconds": time.perf_counter() - self.started}
        summary |= {"eval": plain(scores), "yardsticks": plain(yardsticks), "diverged": self.diverged}
        summary["time"] = {part: seconds for part, seconds in self.seconds.items() if part != "total"}
        with replacing(self.dir / "summary.json") as file:
            json.dump(summary, file, indent=2)
        self.bar.close()
        print(f"Finished in {summary['seconds']:.0f} s at {summary['steps_per_second']:,.0f} steps/s. Without exploration:")
        for name, values in (scores | yardsticks).items():
            spread = f"  (seeds: {' '.join(f'{x:.3g}' for x in values.tolist())})" if len(values) > 1 else ""
            print(f"  {name:<38}{values.nanmean():9.3f}{spread}")
        if self.diverged:
            raise UserError(f"Seeds {self.diverged} diverged and are null in summary.json. Lower --learning-rate.")
        return summary
