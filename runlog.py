"""Everything around a training run that is not the algorithm. You need not read this file to read a paper's.

    1. Flags         RunArgs, cli, entry_point     from the command line or a Python call to checked settings
    2. Stored runs   load_checkpoint, migrate      opening a run folder, of this release or an earlier one
    3. Probes        check_probe                   noticing that a run was made by other code
    4. Run                                         writing a run folder: logs, checkpoints and the summary

A run folder holds:

    args.json       the settings, and the library versions and git commit of every start
    metrics.csv     one row per seed and logging step; TensorBoard and W&B get the mean over seeds
    checkpoint.pt   all that --resume and play.py need; replaced atomically
    summary.json    speed and the final evaluation; there only once the run has finished
"""

import argparse
import csv
import ctypes
import dataclasses
import errno
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import numbers
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
import typing
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, Self

import numpy as np
import psutil
import torch
import tyro
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

import envs
import stacked
from envs import UserError

FORMAT_VERSION = 4

type Probe = dict[str, Tensor]


# 1. Flags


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
    """carry on the run in --run-dir; flags that are left out keep their values, and a larger --total-timesteps extends it"""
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

    def __new__(cls, *_: Any, **flags: Any) -> Self:
        """Remember which flags were written out, since a resumed run fills in the others."""
        args = super().__new__(cls)
        vars(args)["written"] = set(flags)
        return args


# A resumed run may differ in these, which do not change what is learnt. Of a loss trace the content counts, not the path.
MAY_CHANGE = {field.name for field in dataclasses.fields(RunArgs)} - {"seed", "num_seeds", "fast_matmul"} | {"loss_trace"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(args: Any, name: str) -> bool:
    """Whether a flag differs from its default."""
    return getattr(args, name) != getattr(type(args), name)


def cli(main: Callable[[Any], Any], schema: type) -> None:
    """Parse the flags and run. Bad input and a failing disk end in one line; a bug keeps its traceback."""
    try:
        args: Any = tyro.cli(schema)
        typed = [word.split("=")[0].replace("_", "-") for word in sys.argv[1:] if word.startswith("--")]
        args.written = {word.removeprefix("--no-").removeprefix("--").replace("-", "_") for word in typed}
        if platform.libc_ver()[0] == "glibc":
            # glibc would hand each large tensor back to the system, and fault the next one in page by page.
            M_MMAP_MAX, M_TRIM_THRESHOLD = -4, -1
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        main(args)
    except (UserError, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"Error: {error}. Free some space, then --resume.")
        sys.exit(f"Error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("Error: the GPU ran out of memory. Lower --num-seeds or --num-envs, or pass --no-cuda.")
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            sys.exit(
                "Error: this needs more memory than there is. Lower --num-seeds, or the team's, batch's or networks' size."
            )
        if "no kernel image is available" in str(error):
            sys.exit("Error: this build of torch cannot run on this GPU. Install one that can, or pass --no-cuda.")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def peek(name: str) -> str | None:
    """The value of a flag that sets the other flags' defaults, and so must be read before them.

    It comes from the command line or, if it is left out under --resume, from the stored run.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag(name), nargs="?")
    parser.add_argument("--run-dir", "--run_dir", nargs="?")
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    typed, _ = parser.parse_known_args()
    if getattr(typed, name) is None and typed.resume and typed.run_dir:
        with suppress(UserError, OSError):  # the run itself will say what is wrong with the folder
            return stored_settings(typed.run_dir).get(name)
    return getattr(typed, name)


def entry_point[Result](main: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Decorate `train(args)` with this, and a call from Python has the checks and the behaviour of the command line."""

    @functools.wraps(main)
    def run(args: Any) -> Result:
        args = complete(args)
        with torch_settings(args):
            return main(args)

    return run


def complete(args: Any) -> Any:
    """A checked copy of `args`, with a resumed run's stored flags and the content of any loss trace filled in."""
    names = [field.name for field in dataclasses.fields(args)]
    written: set[str] = getattr(args, "written", set()) & set(names)
    args = with_checked_types(args)
    if isinstance(args, RunArgs):  # a flag that was set afterwards, as in `args.gamma = 0.5`, counts as written too
        as_made = type(args)(**{name: getattr(args, name) for name in written})
        written |= {name for name in names if getattr(args, name) != getattr(as_made, name)}
    args.written = written

    stored = {}
    if getattr(args, "resume", False) and args.run_dir is not None:
        stored = stored_settings(args.run_dir)
        if not stored:
            print(f"Note: {args.run_dir} holds no run to resume, so a new one starts with these flags.", file=sys.stderr)
    if not stored and hasattr(args, "recipe") and given(args, "recipe"):
        raise UserError(
            f"{type(args).__name__} has the defaults of the {type(args).recipe} recipe, not of {args.recipe}. "
            f"Use or subclass RECIPES[{args.recipe!r}] instead."
        )
    for name in names:
        if name in stored and name not in written:
            setattr(args, name, tuple(stored[name]) if isinstance(stored[name], list) else stored[name])

    if "loss_trace" in written and args.loss_trace is not None:
        has_moved = args.loss_trace == stored.get("loss_trace") and not Path(args.loss_trace).expanduser().exists()
        args.loss_pattern = stored["loss_pattern"] if has_moved else envs.read_trace(args.loss_trace)
    elif "loss_trace" in written:  # as None, which a run with a trace must then refuse as a changed setting
        args.loss_pattern = type(args).loss_pattern
    return args


def with_checked_types(args: Any) -> Any:
    """A copy of `args` in which every flag has its declared type. The command line's parser would see to that."""
    for name in vars(args).keys() - args.__dataclass_fields__.keys() - {"written"}:
        raise UserError(f"There is no flag called {name}. Check its spelling, or add it to {type(args).__name__}.")
    checked = {}
    hints = typing.get_type_hints(type(args))
    for field in dataclasses.fields(args):
        if field.default is not dataclasses.MISSING and field.default != getattr(type(args), field.name):
            raise UserError(
                f"{type(args).__name__}'s {field.name} would be ignored. Give it a type, and the class @dataclass."
            )
        value = getattr(args, field.name)
        try:
            checked[field.name] = convert(value, hints[field.name])
        except TypeError as wanted:
            raise UserError(f"{flag(field.name)} must be {wanted}, not {value!r}.") from None
    return dataclasses.replace(args, **checked)


def convert(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`. If it is no such thing, a TypeError says what was wanted."""
    kind, options = typing.get_origin(hint), typing.get_args(hint)
    if kind in (types.UnionType, typing.Union) and options[1:] == (types.NoneType,):
        return None if value is None else convert(value, options[0])
    if kind is Literal and value not in options:
        raise TypeError("one of " + ", ".join(map(repr, options)))
    if kind is tuple:
        if not isinstance(value, tuple | list | np.ndarray):
            raise TypeError("a tuple")
        return tuple(convert(item, options[0]) for item in value)
    if hint in (int, float):
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError("a number")
        if hint is int and value % 1 != 0:
            raise TypeError("a whole number")
        return hint(value)
    if hint is bool and not isinstance(value, bool):
        raise TypeError("True or False")
    if hint in (str, Path):
        if not isinstance(value, str | Path):
            raise TypeError("text")
        return hint(value)
    return value


@contextmanager
def torch_settings(args: Any) -> Iterator[None]:
    """Set torch's device, precision and threads for a run. Afterwards they, and the random state, are as they were."""
    device = "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    with ExitStack() as undo:
        # Our matrices are small, so more threads gain little, and they stall each other badly as soon as another
        # program wants a core. Rounding depends on their number too. So one is the default.
        if not os.environ.get("OMP_NUM_THREADS"):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        # Adam's moments for a dead ReLU decay into denormal numbers, which slow a CPU down.
        was_flushing = (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item() == 0
        undo.callback(torch.set_flush_denormal, was_flushing)
        torch.set_flush_denormal(True)

        undo.enter_context(matmul_precision(fast=args.fast_matmul))

        previous = torch.get_default_device()
        if previous.type != device:
            undo.callback(torch.set_default_device, None if previous.type == "cpu" else previous)
            torch.set_default_device(None if device == "cpu" else device)

        undo.enter_context(seeded(0))
        undo.enter_context(torch.enable_grad())
        yield


@contextmanager
def matmul_precision(fast: bool) -> Iterator[None]:
    precision, in_cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("medium" if fast else "highest")
    torch.backends.cudnn.allow_tf32 = fast  # or a GRU would use it unasked
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = in_cudnn


def set_seed(seed: int) -> None:
    """torch.manual_seed, but a run on the CPU leaves the GPUs' random streams alone."""
    if torch.get_default_device().type == "cuda":
        torch.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A random stream of its own, so that evaluating more or less often cannot change the training."""
    gpus = list(range(max(1, torch.cuda.device_count()))) if torch.get_default_device().type == "cuda" else []
    with torch.random.fork_rng(gpus):
        set_seed(seed)
        yield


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


def require(args: Any, names: str, wanted: str, holds: Callable[[Any], bool]) -> None:
    """Refuse any of the space-separated flags whose value is set and is not what is `wanted`."""
    for name in names.split():
        value = getattr(args, name)
        if value is not None and not (abs(value) < 2**62 and holds(value)):  # NaN and infinity fail too
            raise UserError(f"{flag(name)} must be {wanted}, not {value}.")


def require_memory(needed: float, fix: str) -> None:
    """Refuse a buffer of `needed` bytes that would not fit."""
    if torch.get_default_device().type == "cuda":
        free, _ = torch.cuda.mem_get_info()
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        raise UserError(f"This needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {fix}")


def name_idle_flags(args: Any, reasons: dict[str, str]) -> None:
    """Of the flags in `reasons`, which do nothing in this run, name those that the user set. A sweep goes on."""
    written: set[str] = getattr(args, "written", set())
    if written >= {field.name for field in dataclasses.fields(args)}:
        written = set()  # dataclasses.replace writes out every flag, which says nothing of what the user meant
    if args.cuda_graphs and torch.get_default_device().type != "cuda":
        reasons = reasons | {"cuda_graphs": "this run is on the CPU"}
    if not args.track:
        reasons = reasons | dict.fromkeys(("wandb_project_name", "wandb_entity"), "there is no --track")
    for name, reason in reasons.items():
        if name in written or (given(args, name) and not args.resume):
            print(f"Note: {flag(name)} has no effect, since {reason}.", file=sys.stderr)


def differences(old: dict[str, Any], args: Any, extending: bool) -> str:
    """How `args` differs from a run's migrated settings, in words.

    If you add a flag to your copy, its earlier runs count as having had that flag's default.
    """
    new = json.loads(json.dumps(dataclasses.asdict(args)))
    defaults = {name: getattr(type(args), name, None) for name in new}
    old = json.loads(json.dumps(defaults | old))
    free = set(MAY_CHANGE)
    if extending and args.total_timesteps > old["total_timesteps"]:
        free.add("total_timesteps")

    changes = []
    for name in old:
        if name in free or old[name] == new.get(name):
            continue
        if name == "loss_pattern":
            changes.append("--loss-trace now holds other losses")
        elif name not in new:
            changes.append(f"it had {flag(name)}, which only the variant that trained it knows")
        else:
            changes.append(f"{flag(name)} was {old[name]}, now {new.get(name)}")
    return "; ".join(changes)


# 2. Stored runs


def migrate(settings: dict[str, Any], script: str, version: int, source: Path) -> dict[str, Any]:
    """A stored run's settings in today's format. Each flag that it lacks gets the value that makes it act as it did.

    A new flag needs a line here, and a new FORMAT_VERSION, unless its default is the earlier behaviour.
    """
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{source} has format {version}; this code reads up to {FORMAT_VERSION}. Update the code.")
    if version == 1 and (script == "ia_marl" or settings.get("imputer") == "gain"):
        settings = {"gain_hiding": 0.0} | settings
    if version == 1 and script != "ia_marl":
        by_rule = settings["env_id"] != "target" and settings["features"] == "tuned"
        settings = {"assignment": "rule" if by_rule else "learnt"} | settings
    if version <= 2 and script != "ia_marl" and settings["env_id"] == "target" and settings["features"] == "tuned":
        settings = {"lookahead": "none"} | settings
    if version <= 3 and script == "ia_marl":
        settings = {"pool": settings["env_id"] != "tag"} | settings  # elsewhere the flag does nothing
    if version == 1 and script == "ia_marl":
        added = {
            "recipe": "paper",  # it had the paper's batch, schedule and equations
            "actor_learning_rate": settings["learning_rate"],
            "actor_weight_scale": 1.0,
            "standardise": settings["env_id"] not in ("speaker_listener", "tag"),
            "weight_decay": 0.0,
            "diversity_weight": 0.0,
            "deploy_target": False,
        }
        settings = added | settings  # a variant may already have had a flag of one of these names
        if settings["pretrain_episodes"] is None:
            settings["pretrain_episodes"] = 4000 if settings["imputer"] == "gain" else 0
    return settings


def migrate_adam(stored: dict[int, dict[str, Tensor]], optimisers: Iterable[stacked.Adam]) -> None:
    """Up to format 2, a navigation run stored the state of torch's Adam: the moments of each weight, under its number."""
    number = 0
    for adam in optimisers:
        sizes = [weight.numel() for weight in adam.params]
        for mean, square in zip(adam.mean[0].split(sizes), adam.square[0].split(sizes), strict=True):
            if number in stored:  # a weight that never had a gradient has no moments
                mean.copy_(stored[number]["exp_avg"].flatten())
                square.copy_(stored[number]["exp_avg_sq"].flatten())
                adam.count.copy_(stored[number]["step"])
            number += 1


def require_script(args: Any, script: str) -> None:
    """Under --resume, refuse another script's run before its stored flags can cause a stranger message."""
    theirs = read_args(args.run_dir).get("script", script) if args.resume and args.run_dir else script
    if theirs != script:
        raise UserError(f"{args.run_dir} is a run of {theirs}.py. Resume it with that script.")


def read_args(run_dir: str | Path) -> dict[str, Any]:
    """A folder's args.json, migrated. Its `format_version` stays as stored. It is empty if that file is not ours."""
    path = Path(run_dir).expanduser() / "args.json"
    try:
        header = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}
    if not isinstance(header, dict) or not {"format_version", "script", "total_timesteps"} <= header.keys():
        return {}
    return migrate(header, header["script"], header["format_version"], path)


def stored_settings(run_dir: str | Path) -> dict[str, Any]:
    """The flags of the run in a folder, as of its latest start. Empty if no run has started there."""
    settings = read_args(run_dir)
    if not settings and (Path(run_dir).expanduser() / "checkpoint.pt").is_file():
        settings = load_checkpoint(run_dir)["args"]
    return {name: value for name, value in settings.items() if name not in ("run_dir", "resume")}


def load_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    """Open a run's checkpoint on the CPU, wherever it was written. It holds tensors and plain values, and never code."""
    path = Path(run_dir).expanduser()
    for name in "checkpoint.pt", "policy.pt":  # run_all.sh keeps only the second
        if (path / name).is_file():
            path = path / name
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
    saved["args"] = migrate(saved["args"], saved["script"], saved["format_version"], path)
    if saved["format_version"] == 1 and saved["script"] != "ia_marl":  # every episode had the same length
        steps = saved["state"]["iteration"] * saved["args"]["num_envs"] * envs.EPISODE_LENGTH
        saved["state"]["steps"] = [steps] * saved["args"]["num_seeds"]
    saved["format_version"] = FORMAT_VERSION
    return saved


def progress(saved: dict[str, Any]) -> int:
    """The last logged step of an opened checkpoint. The run has finished once this reaches its --total-timesteps."""
    return max((row["global_step"] for row in saved["rows"] if row["phase"] == "train"), default=0)


# 3. Probes
#
# Weights say nothing of the code around them: a policy that was trained with tanh loads into one with ReLU, and
# scores nonsense. So a checkpoint also holds a probe: what its policy and its world answered to some fixed inputs.


def take_probe(probe: Callable[[], Probe]) -> Probe:
    """Ask at full precision, and leave the run's random stream alone."""
    with torch.no_grad(), seeded(0), matmul_precision(fast=False):
        return {name: answer.cpu().clone() for name, answer in probe().items()}


def check_probe(saved: dict[str, Any], probe: Callable[[], Probe], run_dir: str | Path) -> None:
    """Refuse a checkpoint whose stored answers are not those of the running code. Format 1 stored none."""
    stored = saved.get("probe", {})
    if not stored:
        return
    answers = take_probe(probe)
    for name in sorted(stored.keys() & answers.keys()):
        then, now = stored[name].double(), answers[name].double()
        # Another device or thread count rounds otherwise, which moves an answer by about 1e-6 of the largest.
        tolerance = 1e-4 * (1 + then.nan_to_num(0, 0, 0).abs().max().item())
        if then.shape != now.shape or not torch.allclose(now, then, rtol=0, atol=tolerance, equal_nan=True):
            raise other_code(run_dir, f"its {name} answered otherwise to the same inputs")


def other_code(run_dir: str | Path, sign: str) -> UserError:
    return UserError(f"{run_dir} was made by other code than this: {sign}. Use the code that trained it (docs/extending.md).")


# 4. Run


@contextmanager
def replacing(path: Path, mode: str = "w", fix: str = "Free some space, then --resume.") -> Iterator[IO[Any]]:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open(mode) if "b" in mode else partial.open(mode, newline="", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise UserError(f"Could not write {path}: {error.__context__ or error}. {fix}") from error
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


LEARNER_FILES = "ia_marl informarl baselines_onpolicy baselines_offpolicy gain imputers sensing envs stacked".split()


def provenance() -> dict[str, Any]:
    """The code and the machine behind this start."""
    here = Path(__file__).parent
    commit = None
    if (here / ".git").exists() and shutil.which("git"):  # an installed or copied script has no commit of its own
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(command, cwd=here, capture_output=True, text=True, check=False).stdout.strip()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy")}

    # A variant may have the same flags and commit as ours. A digest of the learner's files and the program's tells them apart.
    program = Path(getattr(sys.modules["__main__"], "__file__", __file__))
    sources = [path for path in (program, *(here / f"{name}.py" for name in LEARNER_FILES)) if path.is_file()]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return {
        "git_commit": commit,
        "code": digest.hexdigest()[:12],
        "versions": versions | {"python": platform.python_version()},
        "device": str(torch.get_default_device()),
        "threads": torch.get_num_threads(),
    }


def plain(scores: dict[str, Tensor]) -> dict[str, list[float | None]]:
    """One value per seed, fit for JSON, which has no NaN."""
    return {key: [x if math.isfinite(x) else None for x in values.tolist()] for key, values in scores.items()}


class Run:
    """One run folder. Use it as a context manager: inside, Ctrl-C and SIGTERM wait for the next `tick`."""

    def __init__(
        self,
        script: str,
        args: Any,
        state: Callable[[], dict[str, Any]],
        probe: Callable[[], Probe],
        load: Callable[[dict[str, Any]], None],
    ) -> None:
        """`state` returns whatever the script needs to carry on. Under --resume, `load` is given what it last returned.

        `probe` returns the answers of the policy and the world to fixed inputs (part 3).
        """
        self.script = script
        self.args = args
        self.state = state
        self.probe = probe
        self.settings = json.loads(json.dumps(dataclasses.asdict(args)))
        self.rows: list[dict[str, Any]] = []  # the log
        self.seconds: dict[str, float] = defaultdict(float)  # the time spent in each `timed` part
        self.diverged: list[int] = []
        self.stop_signal = 0

        require(args, "checkpoint_seconds", "0 or more", lambda x: x >= 0)
        if args.track and importlib.util.find_spec("wandb") is None:
            raise UserError("--track needs Weights & Biases: pip install wandb.")
        if args.run_dir is not None:
            self.dir = Path(args.run_dir).expanduser()
            self.dir.mkdir(parents=True, exist_ok=True)
        elif args.resume:
            raise UserError("--resume needs --run-dir, the folder of the run to carry on.")
        else:
            Path("runs").mkdir(exist_ok=True)  # the random suffix parts runs that start in the same second
            made = tempfile.mkdtemp(prefix=f"{args.env_id}__{script}__{args.seed}__{int(time.time())}_", dir="runs")
            self.dir = Path("runs") / Path(made).name
            self.dir.chmod(Path("runs").stat().st_mode)

        self.resumed = args.resume and (self.dir / "checkpoint.pt").exists()
        if self.resumed:
            self.restore(load)
        elif args.resume and (self.dir / "args.json").exists():
            self.check_restart()
        elif any(self.dir.iterdir()):
            raise UserError(f"{self.dir} is not empty. Choose another --run-dir, or add --resume to carry on a run there.")
        else:
            (self.dir / "args.json").touch(exist_ok=False)  # of two runs racing for one folder, the second stops here

    def restore(self, load: Callable[[dict[str, Any]], None]) -> None:
        saved = load_checkpoint(self.dir)
        self.compare(saved["script"], saved["args"])
        load(saved["state"])
        check_probe(saved, self.probe, self.dir)
        self.rows = saved["rows"]
        self.diverged = saved["diverged"]
        self.seconds.update(saved["seconds"])
        torch.set_rng_state(saved["rng"])
        if torch.get_default_device().type == "cuda" and saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(saved["cuda_rng"])

    def check_restart(self) -> None:
        """A run that was killed before its first checkpoint starts again. Its logs will go, so be sure that it is this run."""
        if (self.dir / "summary.json").exists():
            raise UserError(f"{self.dir} has finished and its checkpoint is gone. Choose another --run-dir.")
        if (self.dir / "args.json").read_bytes() or any(self.dir.glob("events.out.tfevents.*")):
            header = read_args(self.dir)
            if not header:
                raise UserError(f"{self.dir} is not a run of this project. Choose another --run-dir.")
            self.compare(header["script"], {name: header[name] for name in self.settings if name in header})

    def compare(self, script: str, old: dict[str, Any]) -> None:
        """Refuse to carry on another run than this one. A larger --total-timesteps extends it."""
        if script != self.script:
            raise UserError(f"{self.dir} is a run of {script}.py. Resume it with that script.")
        if changed := differences(old, self.args, extending=True):
            raise UserError(f"Cannot resume {self.dir} with other settings: {changed}.")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.csv = stack.enter_context((self.dir / "metrics.csv").open("a", newline="", encoding="utf-8"))
            lock(self.csv)
            self.wandb = None
            if self.args.track:
                self.wandb = self.start_wandb()
                stack.push(self.finish_wandb)

            # Whatever can refuse the run has had its say. Only from here on does the folder change.
            start = provenance()
            self.write_args(start)
            self.open_logs(stack)
            verb = "Resuming" if self.resumed else "Starting"
            threads = "1 thread" if start["threads"] == 1 else f"{start['threads']} threads"
            print(f"{verb} {self.dir}: recipe {self.args.recipe}, on {start['device']}, with {threads}", flush=True)

            self.bar = tqdm(total=self.args.total_timesteps, unit="step", unit_scale=True, mininterval=0.5, disable=None)
            stack.callback(self.bar.close)
            if threading.current_thread() is threading.main_thread():  # no other thread may handle signals
                for number in signal.SIGINT, signal.SIGTERM:
                    previous = signal.signal(number, self.request_stop)
                    stack.callback(signal.signal, number, previous)
            self.cleanup = stack.pop_all()
        self.saved_at = time.perf_counter()
        self.started = self.saved_at - self.seconds["total"]
        return self

    def __exit__(self, *error: Any) -> None:
        self.cleanup.__exit__(*error)

    def write_args(self, start: dict[str, Any]) -> None:
        earlier = read_args(self.dir)
        starts = earlier.get("starts", [])
        if earlier and not starts:  # format 1 kept only its latest start
            starts = [{name: earlier.get(name) for name in start}]
        starts.append(start | {"from_step": progress({"rows": self.rows})})
        header = {"format_version": FORMAT_VERSION, "script": self.script}
        with replacing(self.dir / "args.json") as file:
            json.dump(header | self.settings | start | {"starts": starts}, file, indent=2)

    def open_logs(self, stack: ExitStack) -> None:
        """The checkpoint holds the log up to itself. Writing both logs anew from it drops whatever came later."""
        for stale in [*self.dir.glob("events.out.tfevents.*"), self.dir / "summary.json"]:
            stale.unlink(missing_ok=True)
        self.rewrite_table()

        # On a full disk TensorBoard's thread prints a traceback. The next write raises the same error here.
        hook = threading.excepthook
        stack.callback(setattr, threading, "excepthook", hook)
        threading.excepthook = lambda info: None if "tensorboard" in type(info.thread).__module__ else hook(info)

        self.writer = stack.enter_context(SummaryWriter(str(self.dir)))
        lines = [f"    {name}: {value!r}" for name, value in self.settings.items() if name != "loss_pattern"]
        self.writer.add_text("hyperparameters", "\n".join(lines))
        for first in range(0, len(self.rows), self.args.num_seeds):
            self.send_means(self.rows[first : first + self.args.num_seeds])

    def start_wandb(self) -> Any:
        import wandb

        where = {"project": self.args.wandb_project_name, "entity": self.args.wandb_entity}
        try:
            run = wandb.init(name=self.dir.name, config=self.settings, dir=self.dir, **where)
        except wandb.Error as error:
            fix = f"Put that right or pass --no-track, then add: --resume --run-dir '{self.dir}'"
            raise UserError(f"Weights & Biases did not start: {error} {fix}") from error
        run.define_metric("*", step_metric="global_step")
        return run

    def finish_wandb(self, error_type: type[BaseException] | None, *_: Any) -> None:
        """Without an exit code, W&B would show a crashed or stopped run as finished."""
        if self.wandb is not None:
            self.wandb.finish(exit_code=0 if error_type is None else 1)

    def request_stop(self, number: int, _: object) -> None:
        self.stop_signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        self.seconds[part] += 0  # the log has this column even while the first such part is under way
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized() and self.args.cuda:
            torch.cuda.synchronize()
        self.seconds[part] += time.perf_counter() - start

    def training_seconds(self) -> float:
        return sum(seconds for part, seconds in self.seconds.items() if part not in ("total", "evaluating"))

    def log(self, step: int, metrics: dict[str, Tensor], phase: str = "train") -> None:
        """Record one value per seed for each metric, and the seconds spent so far."""
        self.seconds["total"] = time.perf_counter() - self.started
        times = {f"time/{part}": seconds for part, seconds in self.seconds.items()}
        values = {name: per_seed.tolist() for name, per_seed in metrics.items()}
        rows = []
        for seed in range(self.args.num_seeds):
            row = {"phase": phase, "global_step": step, "seed": seed}
            for name, per_seed in values.items():
                row[name] = math.nan if seed in self.diverged else per_seed[seed]
            rows.append(row | times)
        self.rows += rows

        if rows[0].keys() <= set(self.columns):
            csv.DictWriter(self.csv, self.columns).writerows(rows)
            self.csv.flush()
        else:  # the first row of a run, or one with a metric that earlier rows lack
            self.rewrite_table()
        self.send_means(rows)

        score = f"return={metrics['eval/return'].nanmean():.2f}"
        self.bar.set_postfix_str(score, refresh=False)
        if self.bar.disable:  # output goes to a file, where a bar would be noise
            print(f"{phase} global_step={step} {score}", flush=True)

    def rewrite_table(self) -> None:
        self.columns = list(dict.fromkeys(name for row in self.rows for name in row))
        self.csv.seek(0)
        self.csv.truncate()
        if self.rows:
            table = csv.DictWriter(self.csv, self.columns)
            table.writeheader()
            table.writerows(self.rows)
        self.csv.flush()

    def send_means(self, rows: list[dict[str, Any]]) -> None:
        """Give TensorBoard and W&B the mean over the seeds of one logging step."""
        step, phase = rows[0]["global_step"], rows[0]["phase"]
        prefix = "" if phase == "train" else f"{phase}/"
        means = {}
        for name in rows[0]:
            if "/" in name:
                means[prefix + name] = torch.tensor([row[name] for row in rows], device="cpu").nanmean().item()
        for name, mean in means.items():
            self.writer.add_scalar(name, mean, step)
        if self.wandb is not None:
            self.wandb.log(means | {"global_step": step})

    def tick(self, step: int, finite: Tensor, label: str = "") -> None:
        """Call between iterations, with which seeds still have finite losses. Saves or stops when it is time to."""
        self.bar.set_description_str(label, refresh=False)
        self.bar.update(min(step, self.bar.total) - self.bar.n)
        for seed, healthy in enumerate(finite.tolist()):
            if healthy or seed in self.diverged:
                continue
            self.diverged.append(seed)
            if len(self.diverged) == self.args.num_seeds:
                raise UserError(f"The loss is no longer finite. Lower --learning-rate (now {self.args.learning_rate}).")
            self.bar.write(f"The loss of seed {seed} is no longer finite. It is left out, and the others go on.", sys.stderr)
        if self.stop_signal or time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()
        if self.stop_signal:
            self.bar.write(f"Stopped and saved. To carry on, add: --resume --run-dir '{self.dir}'", sys.stderr)
            sys.exit(128 + self.stop_signal)

    def save(self) -> None:
        self.seconds["total"] = time.perf_counter() - self.started
        on_gpu = torch.get_default_device().type == "cuda"
        saved = {
            "format_version": FORMAT_VERSION,
            "script": self.script,
            "args": self.settings,
            "state": self.state(),
            "probe": take_probe(self.probe),
            "rows": self.rows,
            "seconds": dict(self.seconds),
            "diverged": self.diverged,
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state() if on_gpu else None,
        }
        with replacing(self.dir / "checkpoint.pt", "wb") as file:
            torch.save(saved, file)
        self.saved_at = time.perf_counter()

    def finish(self, steps: float, scores: dict[str, Tensor], yardsticks: dict[str, Tensor]) -> dict[str, Any]:
        """Write and print the summary. `steps` is summed over seeds, and is divided by the time that training took."""
        for values in scores.values():
            for seed in self.diverged:
                values[seed] = torch.nan
        summary: dict[str, Any] = {
            "steps_per_second": steps / self.training_seconds(),
            "seconds": time.perf_counter() - self.started,
            "eval": plain(scores),
            "yardsticks": plain(yardsticks),
            "diverged": self.diverged,
            "test_seed": envs.TEST_SEED,
            "time": {part: seconds for part, seconds in self.seconds.items() if part != "total"},
        }
        with replacing(self.dir / "summary.json") as file:
            json.dump(summary, file, indent=2)

        self.bar.close()
        print(f"Finished in {summary['seconds']:.0f} s at {summary['steps_per_second']:,.0f} steps/s. Without exploration:")
        for name, values in (scores | yardsticks).items():
            line = f"  {name:<38}{values.nanmean():9.3f}"
            if len(values) > 1:
                line += f"  (seeds: {' '.join(f'{x:.3g}' for x in values.tolist())})"
            print(line)
        if self.diverged:
            raise UserError(f"Seeds {self.diverged} diverged and are null in summary.json. Lower --learning-rate.")
        return summary
