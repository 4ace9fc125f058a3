"""The page of results that plot.py writes: each claim of the two papers with its verdict, and the tables behind them."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import curves

Results = dict[str, curves.Result]
Row = list[str]

HEADER = "<!-- Written by plot.py. Edit claims.py, not this page. -->"
BASELINES = {
    "InforMARL": "informarl_short",
    "RMAPPO": "rmappo",
    "RMADDPG": "rmaddpg",
    "RMATD3": "rmatd3",
    "RVDN": "rvdn",
    "RQMIX": "rqmix",
    "EMP": "emp",
    "DGN+ATOC": "dgn_atoc",
    "GPG": "gpg",
    "GPG, static": "gpg_static",
}
INPUTS = {"Global": "rmappo", "Local": "local"} | {f"Nearest {k}": f"nearest{k}" for k in (1, 3, 5)}
SWEEP = ("residual", "gain", "interpolate", "drop", "mean", "random", "token")
SWEPT = re.compile(rf"pairs1_(({'|'.join(SWEEP)})_p(0\.\d+)(_every100|))")
SCHEDULES = {"": "slowed as in the paper", "_every100": "every 100 steps"}
HEAVY_LOSS = (
    ("pairs1", "p = 0.7", "residual_p0.7_every100"),
    ("pairs1", "p = 0.4 in bursts of 5", "residual_p0.4_every100_bursts5"),
    ("pairs2", "p = 0.4", "residual_p0.4_every100"),
    ("tag5", "p = 0.3", "residual_p0.3_every100"),
    ("tag5", "p = 0.3, no mask", "residual_p0.3_every100_nomask"),
)
TIMED = ("pairs1", "tag3", "tag4")
TASKS = ("coverage", "formation", "line")
NAVIGATION = {"return": ".1f", "completion_time": ".3f", "collisions_per_agent": ".2f", "success_rate": ".1%"}


def title(world: str) -> str:
    if not (known := re.fullmatch(r"(pairs|tag|target|coverage|formation|line)(\d+)( .*)?", world)):
        return world
    kind, n, rest = known.groups("")
    names = {"pairs": f"Speaker-listener, {n} pair" + "s" * (n != "1"), "tag": f"Tag, {n} predators"}
    return names.get(kind, f"{kind.capitalize()}, {n} agents") + rest


def score(world: str) -> str:
    return "predator_return" if world.startswith("tag") else "return"


def floor(results: Results, world: str) -> float:
    """What a gain is measured from: the listener that ignores messages, or random predators against the fixed prey."""
    final = results[f"{world}_maddpg"].final
    return final["random_predators_vs_fixed_prey" if world.startswith("tag") else "listener_ignoring_messages"].mean()


def kept(results: Results, world: str, name: str) -> tuple[float, float]:
    method, lossless = (results[f"{world}_{x}"].final[score(world)] for x in (name, "maddpg"))
    return curves.kept(method, lossless, floor(results, world))


def sweep(results: Results) -> dict[tuple[str, str], dict[float, tuple[float, float]]]:
    """With one pair: for each method and schedule, the share kept at each p."""
    points: dict[tuple[str, str], dict[float, tuple[float, float]]] = defaultdict(dict)
    for run in sorted(results) if "pairs1_maddpg" in results else ():
        if found := SWEPT.fullmatch(run):
            points[found[2], found[4]][float(found[3])] = kept(results, "pairs1", found[1])
    return points


def plus_minus(estimate: tuple[Any, Any], style: str) -> str:
    mean, half = estimate
    return format(mean, style) + ("" if math.isnan(half) else f" ± {half:{style}}")


def seeds(results: Results, *runs: str) -> str:
    return " or ".join(map(str, sorted({len(results[run].final["return"]) for run in runs if run in results}))) or "no"


def final(results: Results, run: str, metric: str) -> Any:
    return results[run].final.get(metric) if run in results else None


def cell(results: Results, run: str, metric: str, style: str = ".1f") -> str:
    return "" if (values := final(results, run, metric)) is None else plus_minus(curves.interval(values), style)


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if len(lines) > 2 else "Not run."


def verdicts(claims: Iterable[Row]) -> str:
    rows = list(claims)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(row[-1] for row in rows).most_common())
    return f"Of {len(rows)} claims: {tally}.\n\n" + table(["Claim", "First (seeds)", "Second (seeds)", "Verdict"], rows)


def claim(words: str, a: Any, relation: str, b: Any, slack: float, is_time: bool = False) -> Row:
    """The per-seed scores `a` beat `b`, match them to within `slack`, or trail them by more. Of a time, less is better."""
    if a is None or b is None:
        return [words, "", "", "not run"]
    cells = [f"{plus_minus(curves.interval(x), '.3f' if is_time else '.1f')} ({len(x)})" for x in (a, b)]
    a, b = (-a, -b) if is_time else (a, b)
    arguments = {"beats": (a, b, 0.0), "matches": (a, b, -slack), "trails": (b, a, slack)}[relation]
    return [words, *cells, curves.verdict(*arguments)]


def ia_marl_claims(results: Results) -> Iterator[Row]:
    def row(figure: int, world: str, ours: str, relation: str, other: str, metric: str = "") -> Row:
        a, b, lossless = (final(results, f"{world}_{name}", metric or score(world)) for name in (ours, other, "maddpg"))
        words = f"Fig. {figure}. {title(world)}: `{ours}` {relation} `{other}`" + ", as prey" * bool(metric)
        if lossless is None:
            return claim(words, None, relation, None, 0)
        return claim(words, a, relation, b, 0.1 * abs(lossless.mean() - (0 if metric else floor(results, world))))

    for p in 0.1, 0.2, 0.3, 0.4:
        for pretraining in "_pre0", "", "_pre10000":
            enough = p == 0.1 or (p < 0.4 and pretraining != "_pre0")
            yield row(2, "pairs1", f"gain_p{p}{pretraining}", "matches" if enough else "trails", "maddpg")
        for other in ["ddpg"] + [f"gain_p{p}_pre0"] * (p in (0.2, 0.3)):
            yield row(2, "pairs1", f"gain_p{p}_pre10000", "beats", other)
    for world, limit, rates in ("pairs2", 0.2, 3), ("tag3", 0.2, 2), ("tag4", 0.1, 3), ("tag5", 0.1, 3):
        for p in (0.1, 0.2, 0.3)[:rates]:
            yield row(3, world, f"gain_p{p}_pre10000", "matches" if p <= limit else "trails", "maddpg")
        if world.startswith("tag"):
            yield row(3, world, "gain_p0.1_pre10000", "matches", "maddpg", "prey_return")
    yield row(3, "pairs2", "gain_p0.3_pre10000", "beats", "ddpg")
    for unmasked in "gain_p0.1_pre10000_nomask", "random_p0.1_nomask":
        yield row(4, "pairs1", "ddpg", "beats", unmasked)
    yield row(4, "pairs1", "gain_p0.1_pre10000", "beats", "gain_p0.1_pre10000_nomask")
    yield row(4, "pairs1", "ddpg", "matches", "random_p0.1")
    yield row(4, "pairs1", "random_p0.1", "trails", "maddpg")
    yield row(5, "pairs1", "drop_p0.1", "matches", "gain_p0.1_pre10000")
    for world, p in ("pairs1", 0.2), ("pairs2", 0.1), ("pairs2", 0.2):
        yield row(5, world, f"gain_p{p}_pre10000", "beats", f"drop_p{p}")
    for p, other, mask in itertools.product((0.1, 0.2), ("random", "token"), ("", "_nomask")):
        yield row(6, "pairs1", f"gain_p{p}_pre10000{mask}", "beats", f"{other}_p{p}{mask}")


def timing_claims(results: Results) -> Iterator[Row]:
    """Fig. 7. A run has one timing, which its seeds share, so the two numbers are compared as they are."""

    def seconds(world: str, *parts: str) -> float:
        times = [final(results, f"{world}_gain_p0.1_pre10000", f"seconds_per_25000_steps/{part}") for part in parts]
        return sum(math.nan if x is None else x[0] for x in times)

    def row(words: str, a: float, b: float, unit: str) -> Row:
        if math.isnan(a + b):
            return claim(words, None, "beats", None, 0)
        return [words, f"{a:.2f}{unit}", f"{b:.2f}{unit}", ("reproduced" if a > b else "not reproduced") + " in one timing"]

    marl, gain = (
        {w: seconds(w, *parts) for w in TIMED} for parts in (("sampling", "learning"), ("imputer_training", "imputing"))
    )
    for world in TIMED:
        yield row(f"Fig. 7. {title(world)}: MADDPG takes longer than GAIN", marl[world], gain[world], " s")
    growth = (x["tag4"] / x["pairs1"] for x in (marl, gain))
    yield row("Fig. 7. From 2 agents to 5, MADDPG's time grows faster than GAIN's", next(growth), next(growth), " times")


def imputation_errors(results: Results) -> Iterator[Row]:
    for p in 0.2, 0.4, 0.6:
        runs, metric = [f"pairs1_{name}_p{p}_every100" for name in ("residual", "gain")], "imputation_rmse_observation"
        if all(cells := [cell(results, run, metric, ".3f") for run in runs]):
            ours, theirs = (final(results, run, metric) for run in runs)
            yield [str(p), *cells, plus_minus(curves.kept(ours, theirs, floor=0), ".2f")]


def informarl_claims(results: Results) -> Iterator[Row]:
    def row(words: str, a: Any, relation: str, b: Any) -> Row:
        return claim(words, a, relation, b, 0 if b is None else 0.02 * abs(b.mean()))

    for label, name in list(INPUTS.items())[1:]:
        a, b = (final(results, f"target3_{x}", "return") for x in ("rmappo", name))
        yield row(f"RMAPPO: global input beats {label.lower()}", a, "beats", b)
    for n, (label, name) in itertools.product((3, 7), list(BASELINES.items())[1:]):
        runs, relation = (f"target{n}_informarl_short", f"target{n}_{name}"), "matches" if name == "rmappo" else "beats"
        a, b = (results[run].curves["return"].mean(1) if run in results else None for run in runs)
        yield row(f"Sample complexity, {n} agents: InforMARL {relation} {label}", a, relation, b)
    for m, n, home in (3, 10, 3), (7, 3, 7), (10, 3, 10), (15, 3, 10):
        a, b = (final(results, f"target{size}_informarl", f"tested{m}/return") for size in (n, home))
        yield row(f"Transfer to {m} agents: training with {n} matches training with {home}", a, "matches", b)
    for task, m in itertools.product(TASKS, (3, 7)):
        a = final(results, f"{task}3_informarl", f"tested{m}/completion_time")
        b, words = (
            final(results, f"{task}{m}_rmappo", "completion_time"),
            f"{title(f'{task}{m}')}: InforMARL matches RMAPPO's time",
        )
        yield claim(words, a, "matches", b, 0 if b is None else 0.1 * b.mean(), is_time=True)


def navigation(results: Results, run: str, prefix: str = "") -> str:
    columns = ((final(results, run, prefix + name), style) for name, style in NAVIGATION.items())
    return " / ".join(format(values.mean(), style) for values, style in columns if values is not None)


def scores(results: Results, runs: dict[str, str]) -> str:
    rows = (
        [
            label,
            seeds(results, run),
            f"{round(results[run].curves['global_step'][0, -1], -4) / 1000:,.0f}k",
            *(cell(results, run, *metric) for metric in NAVIGATION.items()),
        ]
        for label, run in runs.items()
        if run in results
    )
    return table(["Method", "Seeds", "Steps", "Reward", "Completion time", "Collisions", "Success"], rows)


def page(results: Results, figures: list[str], smoke: bool) -> str:
    def show(*names: str) -> str:
        return "\n\n".join(f"![{name}](figures/{name}.png)" for name in names if name in figures)

    points = sweep(results)
    rates = sorted({p for line in points.values() for p in line})
    sweep_rows = (
        [
            f"`{method}`",
            words,
            *(plus_minus(points[method, schedule][p], ".0%") if p in points[method, schedule] else "" for p in rates),
        ]
        for method in SWEEP
        for schedule, words in SCHEDULES.items()
        if (method, schedule) in points
    )
    heavy_rows = (
        [f"{title(world)}, {loss}", seeds(results, f"{world}_{name}")]
        + [cell(results, f"{world}_{x}", score(world)) for x in (name, "maddpg")]
        + [f"{floor(results, world):.1f}", plus_minus(kept(results, world, name), ".0%")]
        for world, loss, name in HEAVY_LOSS
        if f"{world}_{name}" in results and f"{world}_maddpg" in results
    )
    transfer_rows = (
        [str(m), *(navigation(results, f"target{n}_informarl", f"tested{m}/") for n in (3, 7, 10))] for m in (3, 7, 10, 15)
    )
    task_rows = (
        [
            title(f"{task}{m}"),
            navigation(results, f"{task}3_informarl", f"tested{m}/"),
            navigation(results, f"{task}{m}_rmappo"),
        ]
        for task in TASKS
        for m in (3, 7)
    )
    lossy = {"InforMARL, 7 agents, no loss": "target7_informarl"}
    lossy |= {f"The same, p = 0.4, `{rule}`": f"target7_informarl_{rule}_p0.4" for rule in ("masked", "residual", "drop")}
    for algo in "rvdn", "rqmix":
        lossy[f"{algo.upper()}, 3 agents, no loss"] = f"target3_{algo}"
        lossy |= {f"{algo.upper()}, p = 0.4, `{rule}`": f"target3_{algo}_{rule}_p0.4" for rule in ("interpolate", "drop")}
    everyone = BASELINES | {"InforMARL, `paper`": "informarl_paper"}
    yours = show(*sorted(name for name in figures if name.startswith("yours")))
    text = f"""{HEADER}
# Results

{"**This is a smoke run. It is too short to show anything.**" * smoke}

A score is a mean over seeds with its 95% interval, each seed on fresh episodes without exploration. Returns are per
agent. Curves show the same on fewer episodes, and leave out GAIN's pre-training.

**The rule.** Take Welch's 95% interval for the difference of two means. A claim is *reproduced* if all of the interval
agrees with it, *not reproduced* if none does, and otherwise *undecided* at this number of seeds. *Beats* is a
difference above 0. *Matches* is a shortfall of less than a tenth, and *trails* one of more: a tenth of lossless
MADDPG's gain, of its prey's return, or of a completion time. For a navigation return it is 2%, the slides' own widest
gap on transfer. Nothing corrects for the number of claims. Seed k of two methods meets the same test episodes, which
Welch's interval ignores, so it errs towards *undecided*.

The *gain* is over a listener that ignores messages or, in tag, over random predators against the fixed prey. A method
*keeps* the share of it that it reaches.

## Beyond the papers

### Heavy loss

`--imputer residual --update-every 100`, with no pre-training. *No mask* adds `--update-rule all`.

{table(["World", "Seeds", "`residual`", "MADDPG, no loss", "Floor", "Kept"], heavy_rows)}

{show("heavy_loss")}

### Where each method breaks

The gain kept with one speaker-listener pair, over {seeds(results, *filter(SWEPT.fullmatch, results))} seeds.
`drop` has no imputer, and uses complete steps alone.

{table(["Method", "Updates", *(f"p = {p}" for p in rates)], sweep_rows)}

{show("kept")}

The RMSE of lost observations on fresh episodes, at the end of the runs that update every 100 steps:

{table(["p", "`residual`", "`gain`", "Ratio"], imputation_errors(results))}

### Navigation under loss

`masked` has no imputer: each agent learns from its own arrived steps.

{scores(results, lossy)}

{show("navigation_loss")}

## InforMARL

All but the row marked `paper` use the `tuned` recipe's features and reward terms; RVDN and RQMIX train on their sum.
Sample complexity is the mean return over the whole learning curve.

{verdicts(informarl_claims(results))}

### The motivating experiment

RMAPPO on Target with 3 agents, by its input.

{scores(results, {label: f"target3_{name}" for label, name in INPUTS.items()})}

{show("motivation")}

### Baselines on Target, 3 agents

{scores(results, {label: f"target3_{name}" for label, name in everyone.items()})}

### Baselines on Target, 7 agents

{scores(results, {label: f"target7_{name}" for label, name in everyone.items()})}

{show("baselines")}

### Scalability

Cells here and in the next table are the mean reward / completion time / collisions / success over
{seeds(results, *(f"target{n}_informarl" for n in (3, 7, 10)), *(f"{task}3_informarl" for task in TASKS))} seeds.

{table(["Tested with", "Trained with 3", "7", "10"], (row for row in transfer_rows if any(row[1:])))}

### The other tasks

{table(["Task", "InforMARL, trained with 3", "RMAPPO, trained at this size"], (row for row in task_rows if any(row[1:])))}

## IA-MARL

`gain` has 4,000 pre-training episodes unless `pre` says otherwise, and `nomask` is the paper's simple-IA-MARL. MADDPG
and DDPG lose nothing. In tag the score is the predators'. Without the mask every step is usable, so `nomask` also
updates more often. The paper's text gives no loss rates or pre-training for Figs. 5 and 6; those are our choice.
Methods are compared at equal steps, so one that *trails* may only be slower: see whether its curve still rises.
Fig. 7's times are for 1,000 episodes of one seed.

{verdicts([*ia_marl_claims(results), *timing_claims(results)])}

{show(*(f"fig{k}" for k in range(2, 8)))}

{"## Your runs" * bool(yours)}

{yours}"""
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"
