"""The page of results that plot.py writes: each claim of the two papers with its verdict, and the tables behind them."""

import math
import re
from collections import defaultdict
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
SWEEP = ("residual", "gain", "interpolate", "drop", "mean", "random", "token")
SCHEDULES = {"": "slowed as in the paper", "_every100": "every 100 steps"}
HEAVY_LOSS = (
    ("pairs1", "p = 0.7", "residual_p0.7_every100"),
    ("pairs1", "p = 0.4 in bursts of 5", "residual_p0.4_every100_bursts5"),
    ("pairs2", "p = 0.4", "residual_p0.4_every100"),
    ("tag5", "p = 0.3", "residual_p0.3_every100"),
)
TASKS = ("coverage", "formation", "line")
NAVIGATION = {"return": ".1f", "completion_time": ".3f", "collisions_per_agent": ".2f", "success_rate": ".1%"}


def is_listed(run: str, world: str) -> bool:
    """Whether this is a name that run_all.sh gives."""
    methods = "|".join([*BASELINES.values(), *SWEEP, "maddpg|ddpg|fixedpredators|fixedprey|informarl|local|nearest[135]"])
    words = r"p0\.\d+|pre\d+|every100|bursts5|nomask|paper|masked|residual|drop"
    return re.fullmatch(rf"{re.escape(world.removesuffix(' self-play'))}_({methods})(_({words}))*", run) is not None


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
        if found := re.fullmatch(rf"pairs1_(({'|'.join(SWEEP)})_p(0\.\d+)(_every100|))", run):
            points[found[2], found[4]][float(found[3])] = kept(results, "pairs1", found[1])
    return points


def plus_minus(estimate: tuple[Any, Any], style: str) -> str:
    mean, half = estimate
    return format(mean, style) + ("" if math.isnan(half) else f" ± {half:{style}}")


def cell(results: Results, run: str, metric: str, style: str = ".1f") -> str:
    if run not in results or metric not in results[run].final:
        return ""
    return plus_minus(curves.interval(results[run].final[metric]), style)


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if len(lines) > 2 else "Not run."


def claim(results: Results, words: str, world: str, ours: str, relation: str, other: str, metric: str = "") -> Row:
    """`ours` beats `other`, matches it, or trails it. With a metric ending in @, the mean of the whole curve is compared."""
    runs, metric = [f"{world}_{name}" for name in (ours, other)], metric or score(world)
    if any(run not in results for run in runs + [f"{world}_maddpg"] * world.startswith(("pairs", "tag"))):
        return [words, "", "", "not run"]
    a, b = (results[run].curves[metric[:-1]].mean(1) if metric[-1] == "@" else results[run].final[metric] for run in runs)
    lossless = results[f"{world}_maddpg"].final[metric] if world.startswith(("pairs", "tag")) else None
    slack = 0.1 * abs(b.mean() if lossless is None else lossless.mean() - floor(results, world))
    arguments = {"beats": (a, b, 0.0), "matches": (a, b, -slack), "trails": (b, a, slack)}[relation]
    return [
        words,
        *(f"{plus_minus(curves.interval(x), '.1f')} ({len(x)})" for x in (a, b)),
        curves.verdict(*arguments),
    ]


def ia_marl_claims(results: Results) -> Iterator[Row]:
    def row(figure: int, world: str, p: float, ours: str, relation: str, other: str) -> Row:
        return claim(
            results, f"Fig. {figure}. {title(world)}, p = {p}: `{ours}` {relation} `{other}`", world, ours, relation, other
        )

    for p in 0.1, 0.2, 0.3, 0.4:
        for pretraining in "_pre0", "", "_pre10000":
            enough = p == 0.1 or (p < 0.4 and pretraining != "_pre0")
            yield row(2, "pairs1", p, f"gain_p{p}{pretraining}", "matches" if enough else "trails", "maddpg")
        yield row(2, "pairs1", p, f"gain_p{p}_pre10000", "beats", "ddpg")
    for world, limit in ("pairs2", 0.2), ("tag3", 0.2), ("tag4", 0.1), ("tag5", 0.1):
        for p in 0.1, 0.2, 0.3:
            yield row(3, world, p, f"gain_p{p}_pre10000", "matches" if p <= limit else "trails", "maddpg")
    for unmasked in "gain_p0.1_pre10000_nomask", "random_p0.1_nomask":
        yield row(4, "pairs1", 0.1, "ddpg", "beats", unmasked)
    yield row(4, "pairs1", 0.1, "gain_p0.1_pre10000", "beats", "gain_p0.1_pre10000_nomask")
    yield row(4, "pairs1", 0.1, "ddpg", "matches", "random_p0.1")
    for world, p in ("pairs1", 0.2), ("pairs2", 0.1), ("pairs2", 0.2):
        yield row(5, world, p, f"gain_p{p}_pre10000", "beats", f"drop_p{p}")
    for p in 0.1, 0.2:
        for other in "random", "token":
            for mask in "", "_nomask":
                yield row(6, "pairs1", p, f"gain_p{p}_pre10000{mask}", "beats", f"{other}_p{p}{mask}")


def informarl_claims(results: Results) -> Iterator[Row]:
    for label, name in ("local", "local"), *((f"the nearest {k}", f"nearest{k}") for k in (1, 3, 5)):
        yield claim(results, f"RMAPPO: global input beats {label}", "target3", "rmappo", "beats", name)
    for n in 3, 7:
        for label, name in list(BASELINES.items())[1:]:
            relation = "matches" if name == "rmappo" else "beats"
            words = f"Sample complexity, {n} agents: InforMARL {relation} {label}"
            yield claim(results, words, f"target{n}", "informarl_short", relation, name, "return@")
    for m in 7, 10:
        a, b = (
            results[run].final.get(f"tested{m}/return") if run in results else None
            for run in ("target3_informarl", f"target{m}_informarl")
        )
        words = f"Transfer: tested with {m} agents, training with 3 matches training with {m}"
        if a is None or b is None:
            yield [words, "", "", "not run"]
        else:
            pair = {f"_{k}": curves.Result("", {"return": x}, {}) for k, x in (("a", a), ("b", b))}
            yield claim(pair, words, "", "a", "matches", "b")


def navigation(results: Results, run: str, prefix: str = "") -> str:
    final = results[run].final if run in results else {}
    return " / ".join(
        format(final[prefix + name].mean(), style) for name, style in NAVIGATION.items() if prefix + name in final
    )


def scores(results: Results, runs: dict[str, str]) -> str:
    rows = (
        [label, str(len(results[run].final["return"])), *(cell(results, run, *metric) for metric in NAVIGATION.items())]
        for label, run in runs.items()
        if run in results
    )
    return table(["Method", "Seeds", "Reward", "Completion time", "Collisions", "Success"], rows)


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
        [f"{title(world)}, {loss}", str(len(results[f"{world}_{name}"].final["return"]))]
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
        lossy |= {f"{algo.upper()}, p = 0.4, `{rule}`": f"target3_{algo}_{rule}_p0.4" for rule in ("residual", "drop")}
    verdicts = ["Claim", "First (seeds)", "Second (seeds)", "Verdict"]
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
MADDPG's gain, or in navigation of the second score. Nothing corrects for the number of claims.

The *gain* is over a listener that ignores messages or, in tag, over random predators against the fixed prey. A method
*keeps* the share of it that it reaches.

## Beyond the papers

### Heavy loss

`--imputer residual --update-every 100`, with no pre-training:

{table(["World", "Seeds", "`residual`", "MADDPG, no loss", "Floor", "Kept"], heavy_rows)}

{show("heavy_loss")}

### Where each method breaks

The gain kept with one speaker-listener pair. `drop` has no imputer, and uses complete steps alone.

{table(["Method", "Updates", *(f"p = {p}" for p in rates)], sweep_rows)}

{show("kept")}

### Navigation under loss

`masked` has no imputer: each agent learns from its own arrived steps.

{scores(results, lossy)}

{show("navigation_loss")}

## InforMARL

All but the row marked `paper` use the `tuned` recipe's features and training reward. Sample complexity is the mean
return over the whole learning curve; the other claims compare final returns.

{table(verdicts, informarl_claims(results))}

{show("motivation")}

### Baselines on Target, 3 agents

{scores(results, {label: f"target3_{name}" for label, name in everyone.items()})}

### Baselines on Target, 7 agents

{scores(results, {label: f"target7_{name}" for label, name in everyone.items()})}

{show("baselines")}

### Scalability

Cells are reward / completion time / collisions / success.

{table(["Tested with", "Trained with 3", "7", "10"], (row for row in transfer_rows if any(row[1:])))}

### The other tasks

{table(["Task", "InforMARL, trained with 3", "RMAPPO, trained at this size"], (row for row in task_rows if any(row[1:])))}

## IA-MARL

`gain` has 4,000 pre-training episodes unless `pre` says otherwise, and `nomask` is the paper's simple-IA-MARL. MADDPG
and DDPG lose nothing. In tag the score is the predators'.

{table(verdicts, ia_marl_claims(results))}

{show(*(f"fig{k}" for k in range(2, 8)))}

{"## Your runs" * bool(yours)}

{yours}"""
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"
