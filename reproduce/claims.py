"""Each claim of the two papers with its verdict, and the names of the runs that the tables and figures read.

A run's name is its world and then its method, as experiments.py makes them: pairs1_gain_p0.2, target7_rmappo.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from reproduce import curves
from reproduce.curves import Estimate, Results, Share
from reproduce.experiments import TASKS

# InforMARL's experiments. Each dictionary maps a label to a method.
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
INPUTS = {"Global": "rmappo", "Local": "local", "Nearest 1": "nearest1", "Nearest 3": "nearest3", "Nearest 5": "nearest5"}

# Heavy loss, and the sweep over loss rates with one pair. Their tables and figures show whichever runs have such names,
# so experiments.py alone chooses the worlds and rates.
METHODS = ("residual", "gain", "interpolate", "drop", "mean", "random", "token")
METHOD_AND_RATE = rf"(?P<method>{'|'.join(METHODS)})_p(?P<p>0\.\d+)"
HEAVY = re.compile(rf"(?P<world>pairs\d+)_heavy_{METHOD_AND_RATE}")
SWEPT = re.compile(rf"pairs1_{METHOD_AND_RATE}")

# The reward that the InforMARL slides give for a policy trained with 3 agents, by the number that it is tested with.
SLIDES = {3: 63.2, 7: 61.2, 10: 58.6, 15: 53.2}

# What each group of claims says. A claim's words begin with its group's key.
TOPICS = {
    "Fig. 2": "With pre-training, IA-MARL matches lossless MADDPG up to p = 0.3, and it always beats DDPG",
    "Fig. 3": "The larger the team, the less loss it bears",
    "Fig. 4": "It needs both the mask and a good imputer",
    "Fig. 5": "It beats dropping incomplete steps, except with one pair at p = 0.1",
    "Fig. 6": "GAIN beats random values and a token",
    "RMAPPO": "RMAPPO needs global input",
    "Sample complexity": "InforMARL learns as soon as RMAPPO, and sooner than the other baselines",
    "Transfer": "A policy does as well in a team of another size",
    "Other tasks": "On Coverage, Formation and Line it is as quick as RMAPPO",
}

# The run that Fig. 7 times in each world.
TIMED = {world: f"{world}_gain_p0.1_pre10000" for world in ("pairs1", "tag3", "tag4")}

Scores = np.ndarray | None  # one for each seed, or None if the run was not given
Relation = Literal["beats", "matches", "trails"]


class Claim(NamedTuple):
    """A row of a table of verdicts."""

    words: str
    first: str = ""
    second: str = ""
    verdict: str = "not run"


# Looking up scores


def title(world: str) -> str:
    known = re.fullmatch(r"(pairs|tag|target|coverage|formation|line)(\d+)( .*)?", world)
    if not known:
        return world
    kind, size, rest = known.groups("")
    if kind == "pairs":
        noun = "pair" if size == "1" else "pairs"
        return f"Speaker-listener, {size} {noun}{rest}"
    if kind == "tag":
        return f"Tag, {size} predators{rest}"
    return f"{kind.capitalize()}, {size} agents{rest}"


def plus_minus(estimate: Estimate, style: str) -> str:
    mean, half = estimate
    if math.isnan(half):
        return f"{mean:{style}}"
    return f"{mean:{style}} ± {half:{style}}"


def with_range(share: Share, style: str) -> str:
    if math.isnan(share.low):
        return f"{share.value:{style}}"
    return f"{share.value:{style}} ({share.low:{style}} to {share.high:{style}})"


def seeds(results: Results, *runs: str) -> str:
    """How many seeds these runs have, in words: "10", or "3 or 10"."""
    counts = {len(results[run].final["return"]) for run in runs if run in results}
    return " or ".join(map(str, sorted(counts))) or "no"


def final(results: Results, run: str, metric: str) -> Scores:
    if run not in results:
        return None
    return results[run].final.get(metric)


def main_metric(world: str) -> str:
    return "predator_return" if world.startswith("tag") else "return"


def floor(lossless: curves.Result) -> float:
    """What a gain is measured from: random predators against the fixed prey, or the listener that ignores messages."""
    if lossless.world.startswith("tag"):
        return lossless.final["random_predators_vs_fixed_prey"].mean()
    return lossless.final["listener_ignoring_messages"].mean()


def kept(method: curves.Result, lossless: curves.Result) -> Share:
    """The share of lossless MADDPG's gain that a method keeps."""
    metric = main_metric(lossless.world)
    return curves.kept(method.final[metric], lossless.final[metric], floor(lossless))


def heavy_loss(results: Results) -> dict[tuple[str, float], dict[str, str]]:
    """For each world and loss rate, the run of each method. A world counts once it has its lossless run."""
    rows: dict[tuple[str, float], dict[str, str]] = defaultdict(dict)
    for run in results:
        name = HEAVY.fullmatch(run)
        if name and f"{name['world']}_heavy_maddpg" in results:
            row = rows[name["world"], float(name["p"])]
            row[name["method"]] = run
    return dict(sorted(rows.items()))


def sweep(results: Results) -> dict[str, dict[float, Share]]:
    """With one pair: for each method, the share kept at each loss rate."""
    if "pairs1_maddpg" not in results:
        return {}
    lines: dict[str, dict[float, Share]] = defaultdict(dict)
    for run in sorted(results):
        name = SWEPT.fullmatch(run)
        if name and curves.alike(results[run], results["pairs1_maddpg"]):
            lines[name["method"]][float(name["p"])] = kept(results[run], results["pairs1_maddpg"])
    return dict(lines)


# Verdicts


def judge(words: str, a: Scores, relation: Relation, b: Scores, slack: float, is_time: bool = False) -> Claim:
    """The scores `a` beat `b`, match them to within `slack`, or trail them by more. Of a time, less is better."""
    if a is None or b is None:
        return Claim(words)
    style = ".3f" if is_time else ".1f"
    first = f"{plus_minus(curves.interval(a), style)} ({len(a)})"
    second = f"{plus_minus(curves.interval(b), style)} ({len(b)})"
    if is_time:
        a, b = -a, -b
    if relation == "beats":
        verdict = curves.verdict(a, b, margin=0)
        mean, half = curves.difference(a, b)
        if verdict == "undecided" and abs(mean) + half < slack:  # a true tie, which more seeds would never decide
            verdict = "not reproduced"
    elif relation == "matches":
        verdict = curves.verdict(a, b, margin=-slack)
    else:
        verdict = curves.verdict(b, a, margin=slack)
    return Claim(words, first, second, verdict)


def unlike(words: str) -> Claim:
    """A claim whose runs differ in more than it is about."""
    return Claim(words, "unlike runs", "unlike runs", "undecided")


def slack_of(lossless: curves.Result, metric: str) -> float:
    """A tenth of lossless MADDPG's gain. The prey has no floor, so there it is a tenth of the return."""
    gain = lossless.final[metric].mean()
    if metric != "prey_return":
        gain -= floor(lossless)
    return 0.1 * abs(gain)


def ia_marl_claims(results: Results, paper: bool = False) -> Iterator[Claim]:
    """The IA-MARL paper's Figs. 2 to 6. With `paper`, they are judged on the runs that have its recipe."""

    def claim(figure: int, world: str, ours: str, relation: Relation, other: str, as_prey: bool = False) -> Claim:
        words = f"Fig. {figure}. {title(world)}: `{ours}` {relation} `{other}`"
        metric = main_metric(world)
        if as_prey:
            words += ", as prey"
            metric = "prey_return"
        prefix = f"{world}_paper" if paper else world
        names = [f"{prefix}_{method}" for method in ("maddpg", ours, other)]
        if not all(name in results for name in names):
            return Claim(words)
        lossless, a, b = (results[name] for name in names)
        if not (curves.alike(a, b) and curves.alike(a, lossless)):
            return unlike(words)
        return judge(words, a.final[metric], relation, b.final[metric], slack_of(lossless, metric))

    # Fig. 2: pre-training lets GAIN match lossless MADDPG up to p = 0.3. Without any, it does so only at 0.1.
    for p in 0.1, 0.2, 0.3, 0.4:
        for pretraining, limit in ("_pre0", 0.1), ("", 0.3), ("_pre10000", 0.3):
            yield claim(2, "pairs1", f"gain_p{p}{pretraining}", "matches" if p <= limit else "trails", "maddpg")
        yield claim(2, "pairs1", f"gain_p{p}_pre10000", "beats", "ddpg")
        if p in (0.2, 0.3):
            yield claim(2, "pairs1", f"gain_p{p}_pre10000", "beats", f"gain_p{p}_pre0")

    # Fig. 3: the larger the team, the lower the loss rate up to which it matches.
    for world, limit in ("pairs2", 0.2), ("tag3", 0.2), ("tag4", 0.1), ("tag5", 0.1):
        rates = (0.1, 0.2) if world == "tag3" else (0.1, 0.2, 0.3)
        for p in rates:
            yield claim(3, world, f"gain_p{p}_pre10000", "matches" if p <= limit else "trails", "maddpg")
        if world.startswith("tag"):
            yield claim(3, world, "gain_p0.1_pre10000", "matches", "maddpg", as_prey=True)
    yield claim(3, "pairs2", "gain_p0.3_pre10000", "beats", "ddpg")

    # Fig. 4: both the mask and a good imputer are needed.
    yield claim(4, "pairs1", "ddpg", "beats", "gain_p0.1_pre10000_nomask")
    yield claim(4, "pairs1", "ddpg", "beats", "random_p0.1_nomask")
    yield claim(4, "pairs1", "gain_p0.1_pre10000", "beats", "gain_p0.1_pre10000_nomask")
    yield claim(4, "pairs1", "ddpg", "matches", "random_p0.1")
    yield claim(4, "pairs1", "random_p0.1", "trails", "maddpg")

    # Fig. 5: dropping incomplete steps does as well only with few agents and little loss.
    yield claim(5, "pairs1", "drop_p0.1", "matches", "gain_p0.1_pre10000")
    for world, p in ("pairs1", 0.2), ("pairs2", 0.1), ("pairs2", 0.2):
        yield claim(5, world, f"gain_p{p}_pre10000", "beats", f"drop_p{p}")

    # Fig. 6: GAIN beats the simple imputers, with the mask and without.
    for p in 0.1, 0.2:
        for other in "random", "token":
            for mask in "", "_nomask":
                yield claim(6, "pairs1", f"gain_p{p}_pre10000{mask}", "beats", f"{other}_p{p}{mask}")


def timed_alike(a: curves.Result, b: curves.Result) -> bool:
    """A seed's time depends on how many run side by side, and on the precision."""
    same_speed = curves.same_setting(a, b, "num_seeds") and curves.same_setting(a, b, "fast_matmul")
    return same_speed and curves.same_learner(a, b)


def timing_claims(results: Results) -> Iterator[Claim]:
    """Fig. 7. A run has one timing, which its seeds share, so the two numbers are compared as they are."""

    def seconds(run: str, *parts: str) -> float:
        total = 0.0
        for part in parts:
            timing = final(results, run, f"seconds_per_25000_steps/{part}")
            if timing is None:
                return math.nan
            total += timing[0]
        return total

    def exceeds(words: str, a: float, b: float, unit: str) -> Claim:
        if math.isnan(a) or math.isnan(b):
            return Claim(words)
        verdict = "reproduced" if a > b else "not reproduced"
        return Claim(words, f"{a:.2f} {unit}", f"{b:.2f} {unit}", f"{verdict} in one timing")

    maddpg = {}
    gain = {}
    for world, run in TIMED.items():
        maddpg[world] = seconds(run, "sampling", "learning")
        gain[world] = seconds(run, "imputer_training", "imputing")
        yield exceeds(f"Fig. 7. {title(world)}: MADDPG takes longer than GAIN", maddpg[world], gain[world], "s")

    maddpg_growth = maddpg["tag4"] / maddpg["pairs1"]
    gain_growth = gain["tag4"] / gain["pairs1"]
    words = "Fig. 7. From 2 agents to 5, MADDPG's time grows faster than GAIN's"
    smallest, largest = results.get(TIMED["pairs1"]), results.get(TIMED["tag4"])
    if smallest and largest and not timed_alike(smallest, largest):
        yield unlike(words)
    else:
        yield exceeds(words, maddpg_growth, gain_growth, "times")


def judge_return(words: str, a: Scores, relation: Relation, b: Scores) -> Claim:
    """In navigation, with a slack of 2%."""
    if b is None:
        return Claim(words)
    return judge(words, a, relation, b, slack=0.02 * abs(b.mean()))


def unless_unlike(claim: Claim, results: Results, first: str, second: str) -> Claim:
    """The claim on these two runs as it was judged, unless they differ in more than their method."""
    if claim.verdict == "not run" or curves.alike(results[first], results[second]):
        return claim
    return unlike(claim.words)


def motivation_claims(results: Results, paper: bool = False) -> Iterator[Claim]:
    """InforMARL's motivating experiment. With `paper`, it is judged on the runs that have that recipe."""
    ending = "_paper" if paper else ""
    for label, method in INPUTS.items():
        if label != "Global":
            runs = f"target3_rmappo{ending}", f"target3_{method}{ending}"
            a, b = (final(results, run, "return") for run in runs)
            claim = judge_return(f"RMAPPO: global input beats {label.lower()}", a, "beats", b)
            yield unless_unlike(claim, results, *runs)


def slides_claims(results: Results) -> Iterator[Claim]:
    """Does the paper's recipe reach the slides' own rewards? Those come without a spread, and are taken as exact."""
    for tested, reward in SLIDES.items():
        ours = final(results, "target3_informarl_paper", f"tested{tested}/return")
        claim = judge_return(f"{tested} agents", ours, "matches", np.array([reward, reward]))
        yield claim._replace(second=str(reward))


def informarl_claims(results: Results) -> Iterator[Claim]:
    def mean_of_curve(run: str) -> Scores:
        """The sooner a method learns, the higher this is."""
        if run not in results:
            return None
        return results[run].curves["return"].mean(1)

    yield from motivation_claims(results)

    # InforMARL learns as fast as RMAPPO, which sees everything, and faster than the other baselines.
    for size in 3, 7:
        for label, method in BASELINES.items():
            if label != "InforMARL":
                relation: Relation = "matches" if method == "rmappo" else "beats"
                runs = f"target{size}_informarl_short", f"target{size}_{method}"
                a, b = (mean_of_curve(run) for run in runs)
                claim = judge_return(f"Sample complexity, {size} agents: InforMARL {relation} {label}", a, relation, b)
                yield unless_unlike(claim, results, *runs)

    # A policy trained with a team of another size does as well as one trained at, or nearest to, the tested size.
    for tested, other, nearest in (3, 10, 3), (7, 3, 7), (10, 3, 10), (15, 3, 10):
        runs = f"target{other}_informarl", f"target{nearest}_informarl"
        a, b = (final(results, run, f"tested{tested}/return") for run in runs)
        words = f"Transfer to {tested} agents: training with {other} matches training with {nearest}"
        yield unless_unlike(judge_return(words, a, "matches", b), results, *runs)

    # On the other tasks, InforMARL trained with 3 agents is as quick as RMAPPO trained at the tested size.
    for task in TASKS:
        for size in 3, 7:
            world = f"{task}{size}"
            informarl, rmappo = f"{task}3_informarl", f"{world}_rmappo"
            a = final(results, informarl, f"tested{size}/completion_time")
            b = final(results, rmappo, "completion_time")
            slack = 0 if b is None else 0.1 * b.mean()
            words = f"Other tasks. {title(world)}: InforMARL matches RMAPPO's time"
            claim = judge(words, a, "matches", b, slack, is_time=True)
            yield unless_unlike(claim, results, informarl, rmappo)


def level_rivals(results: Results) -> dict[str, list[str]]:
    """Where a simple rival is shown to match or beat a learnt method: for each such finding, the settings where it holds."""
    found = defaultdict(list)

    def compare(finding: str, where: str, rival: str, method: str, lossless: str = "") -> None:
        if rival not in results or method not in results or not curves.alike(results[rival], results[method]):
            return
        a, b = results[rival].final["return"], results[method].final["return"]
        if not lossless:
            claim = judge_return("", a, "matches", b)
        elif lossless in results:
            claim = judge("", a, "matches", b, slack_of(results[lossless], "return"))
        else:  # without that run there is no margin
            return
        if claim.verdict == "reproduced":
            found[finding].append(where)

    for rival in "drop", "interpolate", "token", "mean", "random":
        for world, pairs, pretraining in ("pairs1", "1 pair", ""), ("pairs2", "2 pairs", "_pre10000"):
            for p in 0.1, 0.2, 0.4, 0.6:
                runs = f"{world}_{rival}_p{p}", f"{world}_gain_p{p}{pretraining}", f"{world}_maddpg"
                compare(f"`{rival}` does as well as GAIN", f"{pairs} at p = {p}", *runs)
    for world, p in heavy_loss(results):
        runs = f"{world}_heavy_interpolate_p{p}", f"{world}_heavy_residual_p{p}", f"{world}_heavy_maddpg"
        where = f"{title(world).split(', ')[1]} at p = {p}"
        compare("`interpolate` does as well as our `residual`", where, *runs)
    inputs = {f"RMAPPO with {label.lower()} input": method for label, method in INPUTS.items() if label != "Global"}
    for size in 3, 7:
        finding = f"With {size} agents on Target, these end level with InforMARL"
        for label, method in (BASELINES | inputs).items():
            if label != "InforMARL":
                compare(finding, label, f"target{size}_{method}", f"target{size}_informarl_short")
    return found
