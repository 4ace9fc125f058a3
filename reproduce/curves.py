"""Per-seed results, read from run folders or from the compact table curves.csv, and their statistics.

The table has a row for each run, metric and seed. `final` is the score on the test episodes once training has ended, and
`curve` the scores along the way, parted by spaces; a run's row `global_step` says when those were taken.
One row of a run may also have `settings`: its script and flags, as JSON.
"""

import csv
import hashlib
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import envs
import runlog
from reproduce import experiments
from runlog import UserError

COLUMNS = ["run", "world", "metric", "seed", "final", "curve"]
CURVES = ("return", "predator_return", "prey_return", "collisions_per_agent")  # the metrics whose history is kept
OUR_WORLD = re.compile(rf"(pairs|tag|{'|'.join(envs.TASKS)})\d+")
FORMULA_SIGNS = ("=", "+", "-", "@")
HAS_RECIPE = "has_recipe"  # a metric that marks an IA-MARL run. One without it was made before ia_marl.py had recipes.
LEARNT = "learnt_assignment"  # likewise, a run in which the network chose each agent's place, and no rule did
FIXED_TEST = "fixed_test"  # likewise, a run that was scored on the episodes that all runs share


class Result(NamedTuple):
    """One run, by metric."""

    world: str  # pairs2, tag5, target7: runs of one world can share axes
    final: dict[str, np.ndarray]  # (seeds,)
    curves: dict[str, np.ndarray]  # (seeds, rows), and `global_step`, (1, rows)
    settings: dict[str, Any] | None = None  # None for a row that someone added without them
    seeds: tuple[int, ...] = ()  # their numbers in a table, which need not be 0, 1, 2


Results = dict[str, Result]  # by the run's name
Estimate = tuple[float, float]  # a mean, and the half-width of its 95% interval


# Reading and writing


def world_of(settings: dict[str, Any]) -> str:
    """A name that two runs share only if their scores can be compared."""
    if settings["env_id"] == "speaker_listener":
        world = f"pairs{settings['num_pairs']}"
    elif settings["env_id"] == "tag":
        world = f"tag{settings['num_predators']}"
        # A score in tag depends on the opponents, so only ours leave the name as it is. Those are the pool or, in a
        # folder of format 1, two runs that run_all.sh made. `meets_pool` tells the two apart.
        opponents = [Path(path.removesuffix("/policy.pt")).name for path in settings["against"]]
        if not opponents and not settings["pool"]:
            world += " self-play"
        elif opponents and opponents != [f"{world}_fixedpredators", f"{world}_fixedprey"]:
            world += " against " + " and ".join(opponents)
    elif settings["env_id"] in envs.TASKS:
        world = f"{settings['env_id']}{settings['num_agents']}"
    else:
        options = settings["env_kwargs"]
        return settings["env_id"] if options == "{}" else f"{settings['env_id']} {options}"

    obstacles = settings.get("num_obstacles", 3)
    arena_size = settings.get("arena_size", 1)
    if settings.get("random_obstacles"):
        world += f" with up to {obstacles} obstacles, size {arena_size:g}"
    elif obstacles != 3 or arena_size != 1:
        world += f" with {obstacles} obstacles, size {arena_size:g}"
    return world


def began_before_recipes(settings: dict[str, Any]) -> bool:
    """Recipes came with format 2. Resuming an earlier run gives it that format, but no `from_step` for its first start."""
    return settings["format_version"] == 1 or "from_step" not in settings["starts"][0]


def settings_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a folder's args.json, what makes the run the run that it is: its script, its flags and its code."""
    bookkeeping = runlog.MAY_CHANGE | {"format_version", "git_commit", "versions", "device", "threads", "starts"}
    settings = {name: value for name, value in stored.items() if name not in bookkeeping}
    settings.setdefault("code", stored["git_commit"])  # format 1 stored no more of it
    if settings.get("loss_pattern"):  # a whole trace would swamp the table
        settings["loss_pattern"] = hashlib.sha256(settings["loss_pattern"].encode()).hexdigest()[:8]
    return settings


def settings_in_name(run: str) -> dict[str, Any]:
    """A table of format 1 has no settings. Of our runs there, the name tells what was lost."""
    p = re.search(r"_p(0\.\d+)", run)
    burst = re.search(r"_bursts(\d+)", run)
    return {"p_missing": float(p[1]) if p else 0.0, "burst_length": float(burst[1]) if burst else None}


def has_lookahead(result: Result) -> bool:
    """Whether a run's inputs had the risk of each move. Settings that do not name the flag come from before it."""
    settings = result.settings or {}
    applies = settings.get("env_id") == "target" and settings.get("features") == "tuned"
    return applies and settings.get("lookahead", "none") != "none"


def meets_pool(result: Result) -> bool:
    """Whether a run of tag was scored against the project's pool of opponents."""
    settings = result.settings or {}
    return result.world.startswith("tag") and bool(settings.get("pool")) and not settings.get("against")


def same_learner(a: Result, b: Result) -> bool:
    """Whether two IA-MARL runs both have a recipe, or both come from before there were any."""
    return (HAS_RECIPE in a.final) == (HAS_RECIPE in b.final)


def recipe_of(result: Result) -> str:
    """It is empty where a table's rows do not say."""
    settings = result.settings or {}
    if settings.get("script") == "ia_marl" and HAS_RECIPE not in result.final:
        return "earlier defaults"
    return str(settings.get("recipe", ""))


def same_setting(a: Result, b: Result, name: str) -> bool:
    return (a.settings or {}).get(name) == (b.settings or {}).get(name)


def alike(a: Result, b: Result) -> bool:
    """Whether two of our runs had the same learner, inputs and test, so that a difference is the method's."""
    if HAS_RECIPE in a.final and not (same_setting(a, b, "recipe") and same_setting(a, b, "total_timesteps")):
        return False
    same_inputs = has_lookahead(a) == has_lookahead(b) and (LEARNT in a.final) == (LEARNT in b.final)
    same_test = meets_pool(a) == meets_pool(b) and (FIXED_TEST in a.final) == (FIXED_TEST in b.final)
    return same_learner(a, b) and same_inputs and same_test


def world_in_name(run: str) -> str:
    """The world of one of our runs."""
    world = run.split("_")[0]
    return f"{world} self-play" if "fixed" in run else world  # format 1's opponents were scored against each other


def as_yours(run: str, reason: str) -> str:
    """Another name for a run that has the name of one of ours, and is not that run."""
    print(f"{run} is not our run of that name ({reason}), so it is shown as yours.")
    return f"{run} (yours)"


def name_of(folder: Path, result: Result) -> str:
    """A folder takes the place of one of our runs only if it has both that run's name and its settings."""
    if folder.name not in experiments.NAMES:
        return folder.name
    assert result.settings is not None
    flags = {name: value for name, value in result.settings.items() if name != "code"}
    reason = experiments.differences(folder.name, flags, began_before_recipes(runlog.read_args(folder)))
    if result.world != world_in_name(folder.name):
        reason = f"it is a run of {result.world}"
    return as_yours(folder.name, reason) if reason else folder.name


def as_arrays(lists: dict[str, list]) -> dict[str, np.ndarray]:
    return {metric: np.array(values, dtype=float) for metric, values in lists.items()}


def read_curves(path: Path, num_seeds: int) -> dict[str, np.ndarray]:
    """The learning curves in a run's metrics.csv, which has one row for each seed at each logging step."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["phase"] == "train"]
    rows.sort(key=lambda row: (float(row["global_step"]), float(row["seed"])))  # someone may have sorted it otherwise
    steps = [row["global_step"] for row in rows[::num_seeds]]
    if [(row["global_step"], float(row["seed"])) for row in rows] != [(x, k) for x in steps for k in range(num_seeds)]:
        raise ValueError("its metrics.csv must have one row for each seed at each step")
    curves = {"global_step": np.array([steps], dtype=float)}
    for metric in CURVES:
        column = f"eval/{metric}"
        if column in rows[0]:
            values = np.array([row[column] for row in rows], dtype=float)
            curves[metric] = values.reshape(-1, num_seeds).T
    return curves


def read_folder(folder: Path) -> Result:
    if not (folder / "summary.json").exists():
        raise UserError(f"{folder} is not a finished run: it has no summary.json. Leave it out, or finish it with --resume.")
    settings = runlog.read_args(folder)
    if not settings:
        raise ValueError("its args.json is missing or unreadable")
    summary = json.loads((folder / "summary.json").read_bytes())
    if summary["diverged"]:
        raise UserError(f"Seeds {summary['diverged']} of {folder} diverged, and a mean of the others would flatter it.")

    final = summary["eval"] | summary["yardsticks"]
    final["eval_episodes"] = [settings["eval_episodes"]]
    if settings["script"] == "ia_marl" and not began_before_recipes(settings):
        final[HAS_RECIPE] = [1]
    if settings["env_id"] in envs.TASKS[1:] and settings["assignment"] == "learnt":
        final[LEARNT] = [1]
    if summary.get("test_seed") == envs.TEST_SEED:
        final[FIXED_TEST] = [1]

    # The paper's Fig. 7 gives the time of each part for 1,000 episodes, which are 25,000 steps.
    training_seconds = sum(seconds for part, seconds in summary["time"].items() if part != "evaluating")
    steps = summary["steps_per_second"] * training_seconds
    for part, seconds in summary["time"].items():
        final[f"seconds_per_25000_steps/{part}"] = [25_000 * seconds / steps]

    # run_all.sh stores a test with 15 agents as tested15.json, in the folder of the run that it tests.
    for path in sorted(folder.glob("tested*.json")):
        scores = json.loads(path.read_bytes())["eval"]
        for metric, values in scores.items():
            final[f"{path.stem}/{metric}"] = values

    curves = read_curves(folder / "metrics.csv", settings["num_seeds"])
    return Result(world_of(settings), as_arrays(final), curves, settings_of(settings))


class Row(NamedTuple):
    """One metric of one seed, from curves.csv."""

    line: int
    final: list[float]  # one number, or none
    curve: list[float]


def numbers_in(cell: str, line: int) -> list[float]:
    try:
        return [float(word) for word in cell.split()]
    except ValueError:
        raise ValueError(f"line {line} has {cell[:40]!r} where numbers belong. Write them like -5.3") from None


def settings_in_cell(cell: str, line: int) -> dict[str, Any]:
    with suppress(ValueError):
        settings = json.loads(cell)
        if isinstance(settings, dict):
            return settings
    raise ValueError(f'line {line} has {cell[:40]!r} where settings belong. Write them like {{"p_missing": 0.2}}')


def table_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line's number, whatever the separator and the order and case of the columns."""
    text = path.read_text(encoding="utf-8-sig")
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        header = [name.lower() for name in next(rows, [])]
        if all(header.count(name) == 1 for name in COLUMNS):
            for row in rows:
                if any(row[len(header) :]):
                    raise ValueError(f"line {reader.line_num} has more cells than the header")
                yield reader.line_num, dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
            return
    raise ValueError(f"its first line must name the columns {', '.join(COLUMNS)}")


def is_score(metric: str) -> bool:
    """Whether claims and tables rest on this metric, so that every seed must have it."""
    return metric.split("/")[-1] in (*CURVES, "completion_time", "success_rate", "settled_rate")


def read_table(path: Path) -> Results:
    worlds: dict[str, str] = {}
    rows: dict[str, dict[str, dict[int, Row]]] = defaultdict(lambda: defaultdict(dict))  # by run, metric and seed
    settings: dict[str, dict[str, Any]] = {}
    for line, cells in table_rows(path):
        run, world, metric = from_cell(cells["run"]), from_cell(cells["world"]), from_cell(cells["metric"])
        if metric.lower() in (*CURVES, "global_step"):
            metric = metric.lower()
        if OUR_WORLD.fullmatch(world.lower()):
            world = world.lower()
        row = Row(line, numbers_in(cells["final"], line), numbers_in(cells["curve"], line))
        seed, *more = numbers_in(cells["seed"], line) or [0]
        if not (run and world and metric) or more or seed % 1 != 0 or len(row.final) > 1:
            raise ValueError(f"line {line} needs a run, a world, a metric, a whole seed and at most one final score")
        if is_score(metric) and not np.isfinite(row.final).all():
            raise ValueError(f"line {line} has the score {cells['final']}, and a mean of the other seeds would flatter {run}")
        if worlds.setdefault(run, world) != world:
            raise ValueError(f"line {line} puts {run} in {world}, but it is a run of {worlds[run]}. Give each its own name")
        if seed in rows[run][metric]:
            raise ValueError(f"line {line} repeats the run, metric and seed of line {rows[run][metric][int(seed)].line}")
        rows[run][metric][int(seed)] = row

        if cells.get("settings"):
            given = settings_in_cell(cells["settings"], line)
            if settings.setdefault(run, given) != given:
                raise ValueError(f"line {line} gives {run} other settings than an earlier line does")
        elif "settings" not in cells and run in experiments.NAMES:
            settings[run] = settings_in_name(run)

    results = {}
    for run, of_run in rows.items():
        # A run of ours came from its folder, whose settings were checked then. That also left it the row eval_episodes.
        name = run
        if run in experiments.NAMES and (run not in settings or "eval_episodes" not in of_run):
            name = as_yours(run, "its rows were added by hand")
        elif run in experiments.NAMES and worlds[run] != world_in_name(run):
            name = as_yours(run, f"it is a run of {worlds[run]}")
        if name in results or (name != run and name in rows):
            raise ValueError(f"two runs would be called {name}. Rename one")
        results[name] = assemble(run, worlds[run], of_run)._replace(settings=settings.get(run))
    return results


def assemble(run: str, world: str, rows: dict[str, dict[int, Row]]) -> Result:
    """One run from its rows, in the order of its seeds. No seed's numbers may slip into another's place."""
    final = {}
    curves = {}
    seeds = sorted(rows["return"])
    for metric, by_seed in rows.items():
        of_whole_run = len(by_seed) == 1 and not is_score(metric)  # such as global_step, or a timing
        if not of_whole_run and sorted(by_seed) != seeds:
            raise ValueError(f"{run} has return for the seeds {seeds}, but {metric} for {sorted(by_seed)}")
        ordered = [by_seed[seed] for seed in sorted(by_seed)]
        has_final = any(row.final for row in ordered)
        has_curve = any(row.curve for row in ordered)
        for row in ordered:
            if has_final != bool(row.final) or has_curve != bool(row.curve):
                raise ValueError(f"line {row.line} lacks a final score or a curve that other seeds of {run} have")
        if has_final:
            final[metric] = [row.final[0] for row in ordered]
        if has_curve:
            curves[metric] = [row.curve for row in ordered]

    lengths = {len(curve) for of_metric in curves.values() for curve in of_metric}
    if "return" not in final or "return" not in curves or "global_step" not in curves or len(lengths) != 1:
        raise ValueError(f"{run} needs the rows return and global_step, with curves of one length")
    steps, *others = curves["global_step"]
    if any(other != steps for other in others):
        raise ValueError(f"the seeds of {run} differ in their global_step. Give each length a run of its own")
    curves["global_step"] = [steps]
    return Result(world, as_arrays(final), as_arrays(curves), seeds=tuple(seeds))


def as_cell(name: str) -> str:
    """A spreadsheet would take a name that begins with = for a formula. An apostrophe in front keeps it text."""
    return "'" + name if name.lstrip("'").startswith(FORMULA_SIGNS) else name


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(FORMULA_SIGNS) else cell


def read_path(path: Path) -> Results:
    """The runs of a table, or the one run of a folder, which is named after it."""
    if not path.exists():
        raise UserError(f"There is no {path}. Give run folders, or a curves.csv.")
    try:
        if path.is_file():
            return read_table(path)
        result = read_folder(path)
        return {name_of(path, result): result}
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is no run folder or curves.csv of this project: {error}.") from error
    except (KeyError, IndexError, TypeError, csv.Error) as error:
        raise UserError(f"{path} is damaged, or is no run folder or curves.csv of this project: {error!r}.") from error


def read(inputs: Iterable[str | Path], outdated: Collection[str] = ()) -> Results:
    """A folder replaces a table's run of the same name, but never another folder's. Tables lose their `outdated` runs."""
    paths = [Path(path).expanduser().resolve() for path in inputs]
    results: Results = {}
    folders: dict[str, Path] = {}
    for path in sorted(paths, key=Path.is_dir):  # tables first
        if path.is_dir():
            namesake = folders.setdefault(path.name, path)
            if namesake != path:
                raise UserError(f"{namesake} and {path} have one name, which labels their curves. Rename one.")
        found = read_path(path)
        if path.is_file():
            found = {name: result for name, result in found.items() if name not in outdated}
        for name in sorted(found.keys() & results.keys()):
            if found[name].world != results[name].world:
                raise UserError(f"{name} is a run of {results[name].world}, and in {path} of {found[name].world}. Rename one.")
            print(f"{name} of {path} replaces the earlier run of that name.")
        results.update(found)
    return results


def as_table(results: Results) -> str:
    """The text of curves.csv."""
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow([*COLUMNS, "settings"])
    for run, (world, final, curves, settings, seeds) in sorted(results.items()):
        for metric in sorted(final | curves):
            style = ".0f" if metric == "global_step" else ".4g"
            num_rows = len(final[metric]) if metric in final else len(curves[metric])
            for seed in range(num_rows):
                score = curve = ""
                if metric in final:
                    score = format(final[metric][seed], ".5g")
                if metric in curves:
                    curve = " ".join(format(x, style) for x in curves[metric][seed])
                flags = json.dumps(settings) if metric == "global_step" and settings is not None else ""
                number = seeds[seed] if seeds else seed
                table.writerow([as_cell(run), as_cell(world), as_cell(metric), number, score, curve, flags])
    return text.getvalue()


# Statistics. Each array has one score for each seed.


def half_width(x: np.ndarray) -> np.ndarray:
    """Of Student's 95% interval for the mean over seeds, the first axis. One seed has no interval, and gives NaN."""
    num_seeds = len(x)
    if num_seeds < 2:
        return np.full(x.shape[1:], math.nan)
    standard_error = x.std(0, ddof=1) / math.sqrt(num_seeds)
    return stats.t.ppf(0.975, num_seeds - 1) * standard_error


def interval(x: np.ndarray) -> Estimate:
    return x.mean(), float(half_width(x))


def difference(a: np.ndarray, b: np.ndarray) -> Estimate:
    """mean(a) - mean(b), with Welch's interval, which lets the two runs differ in spread."""
    mean = a.mean() - b.mean()
    if len(a) < 2 or len(b) < 2:
        return mean, math.nan
    variance_a = a.var(ddof=1) / len(a)  # of the mean
    variance_b = b.var(ddof=1) / len(b)
    variance = variance_a + variance_b
    if variance == 0:
        return mean, 0.0
    # The Welch-Satterthwaite degrees of freedom.
    freedom = variance**2 / (variance_a**2 / (len(a) - 1) + variance_b**2 / (len(b) - 1))
    return mean, stats.t.ppf(0.975, freedom) * math.sqrt(variance)


class Share(NamedTuple):
    """A ratio and its 95% interval, which need not be symmetric. Both ends are NaN if the seeds do not bound it."""

    value: float
    low: float
    high: float


def kept(method: np.ndarray, lossless: np.ndarray, floor: float) -> Share:
    """The share of the lossless gain over `floor` that a method keeps, with Fieller's interval for a ratio."""
    a, b = method - floor, lossless - floor
    share = a.mean() / b.mean()
    _, half = difference(a, share * b)
    if math.isnan(half):
        return Share(share, math.nan, math.nan)
    if half == 0:
        return Share(share, share, share)
    variance_a = a.var(ddof=1) / len(a)  # of the mean
    variance_b = b.var(ddof=1) / len(b)
    t_squared = half**2 / (variance_a + share**2 * variance_b)  # Welch's critical value

    # The interval holds every r for which mean(a) - r mean(b) could be 0:
    # (mean(a) - r mean(b))^2 <= t^2 (variance_a + r^2 variance_b). Its ends are the roots of that quadratic in r.
    quadratic = b.mean() ** 2 - t_squared * variance_b
    if quadratic <= 0:  # the gain itself might be 0
        return Share(share, math.nan, math.nan)
    linear = -2 * a.mean() * b.mean()
    constant = a.mean() ** 2 - t_squared * variance_a
    low, high = np.sort(np.roots([quadratic, linear, constant]).real)
    return Share(share, low, high)


def verdict(a: np.ndarray, b: np.ndarray, margin: float) -> str:
    """On the claim that a - b exceeds `margin`."""
    mean, half = difference(a, b)
    if mean - half > margin:
        return "reproduced"
    if mean + half < margin:
        return "not reproduced"
    return "undecided"
