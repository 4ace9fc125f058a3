"""Judge the user's own runs against ours: the tables of compare.md and compare.tex.

Each table has one method of the user's in its first row, and then our runs of the same world under the same loss.
"""

import json
import math
import re
import unicodedata
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from reproduce import claims, curves
from reproduce.curves import Result, Results

HEADER = ["Run", "Seeds", "Steps", "Mean", "IQM", "P(yours better)", "Verdict", "Not alike in"]
LEGEND = (
    "The score is the return on the test episodes, and in tag the predators'. Mean comes with its 95% interval over seeds. "
    "IQM, the interquartile mean, leaves out the best and the worst quarter of the seeds. P(yours better) is the "
    "probability of improvement: the chance that a seed of yours beats a seed of that row, with a tie counted as half. "
    "The verdict is from Welch's 95% interval for the difference of the means. The last column names what makes a "
    "comparison unfair."
)


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]


class Method(NamedTuple):
    """The seeds of one or more runs that differ in nothing else."""

    name: str
    scores: np.ndarray  # (seeds,)
    run: Result  # the first of those runs


# Statistics, as Agarwal et al. (2021) define them for one task


def interquartile_mean(scores: np.ndarray) -> float:
    return stats.trim_mean(scores, 0.25)


def probability_of_improvement(a: np.ndarray, b: np.ndarray) -> float:
    """Over every pair of a seed of `a` and a seed of `b`."""
    wins = a[:, None] > b
    ties = a[:, None] == b
    return wins.mean() + ties.mean() / 2


def verdict(yours: np.ndarray, ours: np.ndarray) -> str:
    mean, half = curves.difference(yours, ours)
    if math.isnan(half):
        return "too few seeds"
    if mean - half > 0:
        return "yours is better"
    if mean + half < 0:
        return "yours is worse"
    return "undecided"


# What a run is


def metric_of(run: Result) -> str:
    """The main score of the run's world, or the mean return of all agents if rows that were added by hand lack it."""
    main = claims.main_metric(run.world)
    return main if main in run.final else "return"


def scores_of(run: Result) -> np.ndarray:
    return run.final[metric_of(run)]


def steps_of(run: Result) -> float:
    return run.curves["global_step"][0, -1]


def loss_of(run: Result) -> str:
    """In words. Two runs have the same words only if they lose records alike."""
    if run.settings is None:
        return "unknown loss"
    flags: dict[str, Any] = defaultdict(lambda: None, run.settings)
    if flags["loss_pattern"]:
        words = f"the trace {flags['loss_pattern']}"
    elif flags["p_missing_per_agent"]:
        words = f"p = {flags['p_missing_per_agent']}"
    elif flags["p_missing"]:
        words = f"p = {flags['p_missing']}"
    else:
        return "no loss"
    if flags["burst_length"]:
        words += f" in bursts of {flags['burst_length']}"
    if flags["lose"] not in (None, "record"):
        words += f", of {flags['lose']}s alone"
    return words


def scores_by_seed(runs: list[Result]) -> np.ndarray | None:
    """Each seed's score, once. None if a seed has two different scores, which shows that the runs are not one method."""
    by_seed: dict[object, float] = {}
    for run in runs:
        settings = run.settings or {}
        first = settings.get("seed", 0)
        for k, score in enumerate(scores_of(run)):
            # The seeds of ia_marl.py share one random stream, so only a whole run can come twice.
            # Elsewhere seed k of a run is the run of --seed + k.
            seed = (first, settings.get("num_seeds"), k) if settings.get("script") == "ia_marl" else first + k
            if not math.isclose(by_seed.setdefault(seed, score), score, rel_tol=1e-4):  # a table keeps five digits
                return None
    return np.array(list(by_seed.values()))


def pooled(yours: Results) -> list[Method]:
    """Folders with the same code and flags, but for their seeds, are one method."""
    groups = defaultdict(list)
    for name, run in sorted(yours.items()):
        key = name  # a run that does not say what code made it stands alone
        if run.settings and run.settings.get("code"):
            flags = {flag: value for flag, value in run.settings.items() if flag not in ("seed", "num_seeds")}
            key = json.dumps([run.world, flags], sort_keys=True)
        groups[key].append(name)

    methods = []
    for names in groups.values():
        scores = scores_by_seed([yours[name] for name in names])
        if scores is None:
            methods += [Method(name, scores_of(yours[name]), yours[name]) for name in names]
        else:
            methods.append(Method(" + ".join(names), scores, yours[names[0]]))
    return methods


# The tables


def describe(method: Method) -> list[str]:
    """The first five cells of a row."""
    mean = claims.plus_minus(curves.interval(method.scores), ".2f")
    steps = f"{steps_of(method.run):,.0f}"
    return [method.name, str(len(method.scores)), steps, mean, f"{interquartile_mean(method.scores):.2f}"]


def against(yours: Method, ours: Method) -> list[str]:
    """The last three."""
    unlike = []
    if not math.isclose(steps_of(yours.run), steps_of(ours.run), rel_tol=0.02):  # a run ends with a whole rollout
        unlike.append("steps")
    if loss_of(yours.run) != loss_of(ours.run):
        unlike.append(f"loss ({loss_of(ours.run)})")
    if ours.run.world.startswith("tag") and not (curves.meets_pool(yours.run) and curves.meets_pool(ours.run)):
        unlike.append("opponents")
    both_fixed = curves.FIXED_TEST in yours.run.final and curves.FIXED_TEST in ours.run.final
    if not both_fixed or yours.run.final.get("eval_episodes") != ours.run.final.get("eval_episodes"):
        unlike.append("test episodes")
    your_recipe, our_recipe = curves.recipe_of(yours.run), curves.recipe_of(ours.run)
    if ours.run.world.startswith(("pairs", "tag")) and curves.HAS_RECIPE not in ours.run.final:
        unlike.append("recipe (earlier defaults)")
    elif your_recipe and our_recipe and your_recipe != our_recipe:
        unlike.append(f"recipe ({our_recipe})")
    if (curves.LEARNT in yours.run.final) != (curves.LEARNT in ours.run.final):
        unlike.append("assignment")
    if curves.has_lookahead(yours.run) != curves.has_lookahead(ours.run):
        unlike.append("lookahead")
    probability = probability_of_improvement(yours.scores, ours.scores)
    return [f"{probability:.2f}", verdict(yours.scores, ours.scores), "; ".join(unlike)]


def tables(ours: Results, yours: Results) -> list[Table]:
    found = []
    for method in pooled(yours):
        world, loss = method.run.world, loss_of(method.run)
        # A score of tag against oneself says nothing of another run.
        in_world = {name: run for name, run in sorted(ours.items()) if run.world == world and "self-play" not in world}
        rivals = [name for name, run in in_world.items() if loss_of(run) == loss]
        if not rivals:  # we have no run under this loss, so show those without any
            rivals = [name for name, run in in_world.items() if loss_of(run) == "no loss"]

        metric = metric_of(method.run)
        rows = [describe(method) + ["", "", ""]]
        for name in rivals:
            rival = Method(name, ours[name].final[metric], ours[name])
            rows.append(describe(rival) + against(method, rival))
        caption = f"{claims.title(world)}, {loss}"
        if metric != claims.main_metric(world):
            caption += ", by the mean return of all agents"
        found.append(Table(caption, rows))
    return found


# Two ways to print them. A folder may be called anything, and its name must stay text.


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", " ".join(text.split()))


def as_markdown(found: list[Table]) -> str:
    lines = ["# Your runs beside ours", "", LEGEND]
    for caption, rows in found:
        lines += ["", f"## {markdown_text(caption)}", ""]
        for row in HEADER, ["---"] * len(HEADER), *rows:
            lines.append("| " + " | ".join(map(markdown_text, row)) + " |")
    return "\n".join(lines) + "\n"


LATEX_SIGNS = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # after a row's \\, these two would be read as its options
    "*": "{*}",
}


def latex_text(text: str) -> str:
    """Plain pdfLaTeX has few letters beyond ASCII. An accent is left out, and any other sign is given by its number."""
    signs = []
    for sign in unicodedata.normalize("NFKD", " ".join(text.split())):
        if sign in LATEX_SIGNS:
            signs.append(LATEX_SIGNS[sign])
        elif sign.isascii() and sign.isprintable():
            signs.append(sign)
        elif not unicodedata.combining(sign):
            signs.append(f"(U+{ord(sign):04X})")
    return "".join(signs)


def as_latex(found: list[Table]) -> str:
    """A whole document that needs no package. Each `table` can be copied into a paper as it is."""
    lines = [
        r"\documentclass{article}",
        r"\setlength{\oddsidemargin}{-1cm}\setlength{\textwidth}{18.5cm}",
        r"\begin{document}",
    ]
    lines.append(latex_text(LEGEND))
    for caption, rows in found:
        header, yours, *ours = (" & ".join(map(latex_text, row)) + r" \\" for row in (HEADER, *rows))
        lines += ["", r"\begin{table}[!h]\centering\scriptsize", rf"\caption{{{latex_text(caption)}}}"]
        lines += [r"\begin{tabular}{lrrrrrlp{2.5cm}}", r"\hline", header, r"\hline", yours, r"\hline", *ours, r"\hline"]
        lines += [r"\end{tabular}", r"\end{table}", r"\clearpage"]
    return "\n".join([*lines, r"\end{document}"]) + "\n"
