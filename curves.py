"""Per-seed results, read from run folders or from the compact table curves.csv, and their statistics.

The table has a row for each run, metric and seed. `final` is the score on fresh episodes once training has ended, and
`curve` the scores along the way, parted by spaces; a run's row `global_step` says when those were taken.
"""

import csv
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from runlog import FORMAT_VERSION, UserError

COLUMNS = ["run", "world", "metric", "seed", "final", "curve"]
CURVES = ("return", "predator_return", "prey_return", "collisions_per_agent")


class Result(NamedTuple):
    world: str  # pairs2, tag5, target7: runs of one world can share axes
    final: dict[str, np.ndarray]  # (seeds,)
    curves: dict[str, np.ndarray]  # (seeds, rows), and `global_step`, (1, rows)


def read_folder(folder: Path) -> Result:
    if not (folder / "summary.json").exists():
        raise UserError(f"{folder} is not a finished run: it has no summary.json. Leave it out, or finish it with --resume.")
    args, summary = (json.loads((folder / name).read_bytes()) for name in ("args.json", "summary.json"))
    if args["format_version"] != FORMAT_VERSION:
        raise UserError(f"{folder} has format {args['format_version']}; this code reads {FORMAT_VERSION}. Update the code.")
    if summary["diverged"]:
        raise UserError(f"Seeds {summary['diverged']} of {folder} diverged, and a mean of the others would flatter it.")
    with (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    rows, S = [row for row in rows if row["phase"] == "train"], args["num_seeds"]
    curves = {name: [row[f"eval/{name}"] for row in rows] for name in CURVES if f"eval/{name}" in rows[0]}
    final = summary["eval"] | summary["yardsticks"] | {"eval_episodes": [args["eval_episodes"]]}
    steps = summary["steps_per_second"] * sum(t for part, t in summary["time"].items() if part != "evaluating")
    final |= {f"seconds_per_25000_steps/{part}": [25_000 * t / steps] for part, t in summary["time"].items()}
    for tested in sorted(folder.glob("tested*.json")):
        final |= {f"{tested.stem}/{name}": values for name, values in json.loads(tested.read_bytes())["eval"].items()}
    sizes = {"speaker_listener": f"pairs{args.get('num_pairs')}", "tag": f"tag{args.get('num_predators')}"}
    world = sizes.get(args["env_id"], f"{args['env_id']}{args.get('num_agents', '')}")
    if args["env_id"] == "tag":  # scores against other opponents than run_all.sh's cannot be set beside ours
        opponents = [Path(path.removesuffix("/policy.pt")).name for path in args["against"]]
        if opponents != [f"{world}_fixedpredators", f"{world}_fixedprey"]:
            world += f" against {' and '.join(opponents)}" if opponents else " self-play"
    if (args.get("num_obstacles", 3), args.get("random_obstacles", False), args.get("arena_size", 1)) != (3, False, 1):
        world += f" with {'up to ' * args['random_obstacles']}{args['num_obstacles']} obstacles, size {args['arena_size']:g}"
    world += f" {args['env_kwargs']}" if args.get("env_kwargs", "{}") != "{}" else ""
    arrays = {name: np.array(values, dtype=float).reshape(-1, S).T for name, values in curves.items()}
    arrays["global_step"] = np.array([[row["global_step"] for row in rows[::S]]], dtype=float)
    return Result(world, {name: np.array(values, dtype=float) for name, values in final.items()}, arrays)


def read_table(path: Path) -> dict[str, Result]:
    final: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    curves: dict[tuple[str, str], dict[str, list[list[str]]]] = defaultdict(lambda: defaultdict(list))
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = (row for row in csv.reader(file) if any(row))
    if header != COLUMNS:
        raise ValueError(f"its first line is not {','.join(COLUMNS)}")
    for run, world, metric, _, value, curve in rows:
        if value:
            final[run, world][metric].append(float(value))
        if curve:
            curves[run, world][metric].append(curve.split())
    for key in final.keys() | curves.keys():
        lengths = {len(row) for rows in curves[key].values() for row in rows}
        if len(lengths) != 1 or not {"global_step", "return"} <= curves[key].keys() or "return" not in final[key]:
            raise ValueError(f"{key[0]} needs the rows return and global_step, with curves of one length")
    return {
        key[0]: Result(key[1], *({k: np.array(x, dtype=float) for k, x in part[key].items()} for part in (final, curves)))
        for key in final
    }


def read(paths: tuple[str, ...]) -> dict[str, Result]:
    """A run is named after its folder. It replaces a table's run of that name, but never another folder's."""
    results: dict[str, Result] = {}
    folders: dict[str, Path] = {}
    for path in sorted((Path(path).expanduser().resolve() for path in paths), key=Path.is_dir):
        if not path.exists():
            raise UserError(f"There is no {path}. Give run folders, or a curves.csv.")
        try:
            if path.is_file():
                found = read_table(path)
            elif folders.setdefault(path.name, path) != path:
                raise UserError(f"{folders[path.name]} and {path} have one name, which labels their curves. Rename one.")
            else:
                found = {path.name: read_folder(path)}
        except UserError:
            raise
        except (ValueError, KeyError, IndexError, TypeError, csv.Error) as error:
            raise UserError(f"{path} is damaged, or is no run folder or curves.csv of this project: {error!r}.") from error
        for name in sorted(found.keys() & results.keys()):
            print(f"{name} of {path} replaces the earlier run of that name.")
        results |= found
    return results


def write_table(results: dict[str, Result], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(COLUMNS)
        for run, (world, final, curves) in sorted(results.items()):
            for metric in sorted(final | curves):
                for seed in range(len(final.get(metric, [0]))):
                    value = f"{final[metric][seed]:.5g}" if metric in final else ""
                    style = ".0f" if metric == "global_step" else ".4g"
                    curve = " ".join(format(x, style) for x in curves[metric][seed]) if metric in curves else ""
                    table.writerow([run, world, metric, seed, value, curve])


def interval(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, the first axis, and the half-width of Student's 95% interval. One seed has no interval."""
    if len(x) < 2:
        return x.mean(0), x.mean(0) * math.nan
    return x.mean(0), stats.t.ppf(0.975, len(x) - 1) * x.std(0, ddof=1) / math.sqrt(len(x))


def difference(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """mean(a) - mean(b), and the half-width of Welch's 95% interval."""
    if min(len(a), len(b)) < 2:
        return a.mean() - b.mean(), math.nan
    u, v = a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)
    freedom = (u + v) ** 2 / (u * u / (len(a) - 1) + v * v / (len(b) - 1)) if u + v else 1
    return a.mean() - b.mean(), stats.t.ppf(0.975, freedom) * math.sqrt(u + v)


def kept(method: np.ndarray, lossless: np.ndarray, floor: float) -> tuple[float, float]:
    """The share k of the lossless gain over `floor` that a method keeps. Its interval allows for both runs' noise."""
    gain = lossless.mean() - floor
    share = (method.mean() - floor) / gain
    return share, difference(method, share * lossless)[1] / abs(gain)  # to first order, dk = (d method - k d lossless) / gain


def verdict(a: np.ndarray, b: np.ndarray, margin: float) -> str:
    """On the claim that a - b exceeds `margin`."""
    mean, half = difference(a, b)
    return "reproduced" if mean - half > margin else "not reproduced" if mean + half < margin else "undecided"
