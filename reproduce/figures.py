"""The figures. Each leaves out the runs that it is not given, and is None if that leaves nothing to show."""

import math
import re
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reproduce import claims, curves
from reproduce.curves import Results

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. Markers repeat what they say.
COLOURS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
MARKERS = "osD^vPX*<>"
GREY = "0.45"
AXIS_LABELS = {
    "return": "Return per agent",
    "predator_return": "Predator's return",
    "prey_return": "Prey's return",
    "collisions_per_agent": "Collisions per agent",
}
# For each metric, the scripted policies whose scores are drawn as level lines.
YARDSTICKS = {
    "return": {
        "listener_told_the_goal": "Script told the goal",
        "listener_ignoring_messages": "Script ignoring messages",
        "told_script_return": "Script ignoring everyone",
    },
    "predator_return": {"random_predators_vs_fixed_prey": "Random predators"},
    "collisions_per_agent": {"told_script_collisions_per_agent": "Script ignoring everyone"},
}
LOSSLESS = {"MADDPG": "maddpg", "DDPG": "ddpg"}


class Panel(NamedTuple):
    """One pair of axes with learning curves."""

    title: str
    metric: str
    runs: dict[str, str]  # by their labels


# What each figure of learning curves shows


def panel(world: str, methods: dict[str, str], p: float | None = None, metric: str = "return") -> Panel:
    title = claims.title(world)
    if p is not None:
        title += f", p = {p}"
    runs = {label: f"{world}_{method}" for label, method in methods.items()}
    return Panel(title, metric, runs)


def two_panels(world: str, methods: dict[str, str]) -> list[Panel]:
    """Tag has two sides, and navigation has collisions as well as a return."""
    if world.startswith("tag"):
        metrics = "prey_return", "predator_return"
    else:
        metrics = "return", "collisions_per_agent"
    return [panel(world, methods, metric=metric) for metric in metrics]


def by_pretraining(p: float) -> Panel:
    methods = {
        "IA-MARL, 0 pre-training episodes": f"gain_p{p}_pre0",
        "IA-MARL, 4,000 pre-training episodes": f"gain_p{p}",
        "IA-MARL, 10,000 pre-training episodes": f"gain_p{p}_pre10000",
    }
    return panel("pairs1", LOSSLESS | methods, p)


def by_mask(p: float, imputer: str) -> Panel:
    methods = {
        "GAIN": f"gain_p{p}_pre10000",
        imputer: f"{imputer}_p{p}",
        "GAIN, no mask": f"gain_p{p}_pre10000_nomask",
        f"{imputer}, no mask": f"{imputer}_p{p}_nomask",
    }
    return panel("pairs1", LOSSLESS | methods, p)


def against_dropping(world: str, p: float) -> Panel:
    methods = {"IA-MARL": f"gain_p{p}_pre10000", "Incomplete steps dropped": f"drop_p{p}"}
    return panel(world, LOSSLESS | methods, p)


def heavy_loss(results: Results) -> list[Panel]:
    panels = []
    for world, p in claims.heavy_loss(results):
        methods = {"MADDPG, no loss": "heavy_maddpg"}
        for method in claims.METHODS:
            methods[method] = f"heavy_{method}_p{p}"
        panels.append(panel(world, methods, p))
    return panels


def learning_curves() -> dict[str, list[Panel]]:
    """The panels of each figure, by the name of its file. The numbers are those of the IA-MARL paper."""
    by_loss = LOSSLESS | {f"IA-MARL, p = {p}": f"gain_p{p}_pre10000" for p in (0.1, 0.2, 0.3)}
    lossy_navigation = {
        "No loss": "informarl",
        "Masked, p = 0.4": "informarl_masked_p0.4",
        "residual, p = 0.4": "informarl_residual_p0.4",
        "Dropped, p = 0.4": "informarl_drop_p0.4",
    }
    return {
        "fig2": [by_pretraining(p) for p in (0.1, 0.2, 0.3, 0.4)],
        "fig3": [
            *two_panels("tag3", by_loss),
            *two_panels("tag4", by_loss),
            *two_panels("tag5", by_loss),
            panel("pairs2", by_loss),
        ],
        "fig4": [by_mask(0.1, "random")],
        "fig5": [
            against_dropping("pairs1", 0.1),
            against_dropping("pairs1", 0.2),
            against_dropping("pairs2", 0.1),
            against_dropping("pairs2", 0.2),
        ],
        "fig6": [by_mask(0.1, "random"), by_mask(0.2, "random"), by_mask(0.1, "token"), by_mask(0.2, "token")],
        "motivation": two_panels("target3", claims.INPUTS),
        "baselines": two_panels("target3", claims.BASELINES) + two_panels("target7", claims.BASELINES),
        "navigation_loss": two_panels("target7", lossy_navigation),
    }


# Drawing


def style(k: int) -> dict:
    """How the k-th line looks. Once the colours have run out, lines are dashed."""
    return {
        "color": COLOURS[k % len(COLOURS)],
        "marker": MARKERS[k % len(MARKERS)],
        "markersize": 4,
        "linestyle": "-" if k < len(COLOURS) else "--",
    }


def as_text(label: str) -> str:
    """A label may be a folder's name. Matplotlib would read $x$ as a formula, and hide a label that begins with _."""
    if label.startswith("_"):
        label = " " + label
    return label.replace("$", r"\$")


def draw_panel(axes: Axes, panel: Panel, results: Results) -> None:
    ends = []  # where each mean curve ends
    shows_pool = any(curves.meets_pool(results[run]) for run in panel.runs.values() if run in results)
    for k, (label, run) in enumerate(panel.runs.items()):
        if run not in results:
            continue
        if shows_pool and not curves.meets_pool(results[run]):
            label += ", against other opponents"
        steps = results[run].curves["global_step"][0] / 1000
        values = results[run].curves[panel.metric]  # (seeds, rows)
        mean = values.mean(0)
        half = curves.half_width(values)
        axes.plot(steps, mean, label=as_text(f"{label} ({len(values)})"), markevery=(k % 4, 4), **style(k))
        # The wide interval of a few seeds must not flatten every curve, so the band has no say in the limits.
        limits = axes.dataLim.frozen()
        axes.fill_between(steps, mean - half, mean + half, color=style(k)["color"], alpha=0.15, linewidth=0)
        axes.dataLim.set(limits)
        ends.append(mean[-1])
        final = results[run].final  # any run of a world has that world's yardsticks

    linestyles = [":", "-."]
    for name, label in YARDSTICKS.get(panel.metric, {}).items():
        if name in final:
            axes.axhline(final[name].mean(), color=GREY, linestyle=linestyles.pop(0), linewidth=1, label=label)

    axes.margins(y=0.1)
    if "listener_ignoring_messages" in final:
        # An untrained listener runs off, and its first scores would flatten the curves too.
        bottom = min(1.4 * final["listener_ignoring_messages"].mean(), min(ends) - 1)
        axes.set_ylim(bottom, axes.dataLim.ymax + 1)
    axes.set(title=panel.title, xlabel="Thousands of environment steps", ylabel=AXIS_LABELS[panel.metric])
    axes.legend(title="Method (seeds)", fontsize=7, title_fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))


def draw_curves(results: Results, panels: list[Panel], at_least: int = 2) -> Figure | None:
    """Two panels to a row. A panel that has fewer than `at_least` of its runs compares nothing, and is left out."""
    shown = []
    for panel in panels:
        given = [run for run in panel.runs.values() if run in results]
        if len(given) >= at_least:
            shown.append(panel)
    if not shown:
        return None
    columns = min(2, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(6.5 * columns, 3.6 * rows), layout="constrained")
    for place, panel in enumerate(shown, start=1):
        draw_panel(figure.add_subplot(rows, columns, place), panel, results)
    return figure


def draw_kept(results: Results) -> Figure | None:
    """The share of the lossless gain that each method keeps, against the loss rate."""
    sweep = claims.sweep(results)
    if not sweep:
        return None
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for k, method in enumerate(claims.METHODS):
        if method in sweep:
            points = {0.0: curves.Share(1, 1, 1)} | sweep[method]  # with nothing lost, every method is MADDPG
            rates = np.array(list(points)) + 0.004 * (k - 3)  # a little apart, so that no bar hides another
            share, low, high = 100 * np.array(list(points.values())).T
            axes.errorbar(rates, share, [share - low, high - share], label=method, capsize=2, **style(k))
    axes.axhline(90, color=GREY, linestyle=":", linewidth=1)
    axes.set(xlabel="Share of records lost, p", ylabel=f"Gain kept, % ({claims.seeds(results, 'pairs1_maddpg')} seeds)")
    axes.legend(fontsize=8, loc="lower left", ncols=2)
    return figure


def draw_time(results: Results) -> Figure | None:
    """The paper's Fig. 7: a bar for each world, made of the time that each part of training takes."""
    finals = {}  # by the label of their bar
    for world, run in claims.TIMED.items():
        if run in results:
            label = f"{claims.title(world)}\n({claims.seeds(results, run)} seeds side by side)"
            finals[label] = results[run].final
    if not finals:
        return None
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    left = np.zeros(len(finals))
    for k, part in enumerate(("sampling", "learning", "imputer_training", "imputing")):
        seconds = np.array([final[f"seconds_per_25000_steps/{part}"][0] for final in finals.values()])
        axes.barh(list(finals), seconds, left=left, color=COLOURS[k], label=part.replace("_", " "))
        left += seconds
    axes.set(xlabel="Seconds for 1,000 episodes, per seed")
    axes.legend(fontsize=8)
    return figure


def draw_yours(results: Results, world: str, yours: list[str]) -> Figure | None:
    """The user's own runs in one world, after our main methods there."""
    main_methods = LOSSLESS | {"IA-MARL, p = 0.2": "gain_p0.2", "InforMARL": "informarl"}
    runs = panel(world, main_methods).runs
    for run in yours:
        label = run
        while label in runs:  # a folder called MADDPG must not take the place of our curve
            label += ", yours"
        runs[label] = run
    # One panel for each metric that all of the runs have.
    metrics = list(AXIS_LABELS)
    for run in runs.values():
        if run in results:
            metrics = [metric for metric in metrics if metric in results[run].curves]
    if "prey_return" in metrics:
        metrics.remove("return")  # a mean over both sides of tag says nothing
    panels = [Panel(claims.title(world), metric, runs) for metric in metrics]
    return draw_curves(results, panels, at_least=1)


def draw_all(results: Results, yours: list[str]) -> dict[str, Figure]:
    """Every figure that has something to show, by the name of its file."""
    ours = {run: result for run, result in results.items() if run not in yours}
    figures = {name: draw_curves(ours, panels) for name, panels in learning_curves().items()}
    figures["heavy_loss"] = draw_curves(ours, heavy_loss(ours))
    figures["fig7"] = draw_time(ours)
    figures["kept"] = draw_kept(ours)
    for world in sorted({results[run].world for run in yours}):
        name = "yours_" + re.sub(r"\W+", "_", world)
        while name.lower() in map(str.lower, figures):  # two worlds may differ only in punctuation
            name += "_"
        figures[name] = draw_yours(results, world, [run for run in yours if results[run].world == world])
    return {name: figure for name, figure in figures.items() if figure is not None}
