"""Draw every figure and table from run folders, or from the compact table of earlier ones (docs/reproducing.md).

    python plot.py docs/curves.csv runs/mine --out plots

Runs are known by the names that run_all.sh gives their folders. Any other is yours, and is drawn beside the main
methods of its world. A figure leaves out the runs that it does not get.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure

import claims
import curves
import runlog
from claims import BASELINES, SWEEP, Results


@dataclass
class Args:
    """Write figures/, results.md and curves.csv."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """finished run folders, and any curves.csv"""
    out: Path = Path("plots")
    """the folder to write to"""
    pdf: bool = False
    """write each figure as a PDF too"""
    cuda = fast_matmul = False  # no flags: nothing here is computed with torch


# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. Markers repeat what they say.
COLOURS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
MARKERS = "osD^vPX*<>"
AXES = {
    "return": "Return per agent",
    "predator_return": "Predator's return",
    "prey_return": "Prey's return",
    "collisions_per_agent": "Collisions per agent",
}
YARDSTICKS = {  # of each metric
    "return": {
        "listener_told_the_goal": "Script told the goal",
        "listener_ignoring_messages": "Script ignoring messages",
        "told_script_return": "Script ignoring everyone",
    },
    "predator_return": {"random_predators_vs_fixed_prey": "Random predators"},
    "collisions_per_agent": {"told_script_collisions_per_agent": "Script ignoring everyone"},
}
Panel = tuple[str, str, dict[str, str]]  # its title, its metric, and the run behind each label


def panel(world: str, lines: dict[str, str], note: str = "", metric: str = "return") -> Panel:
    return claims.title(world) + note, metric, {label: f"{world}_{name}" for label, name in lines.items()}


def both(world: str, lines: dict[str, str]) -> list[Panel]:
    metrics = ("prey_return", "predator_return") if world.startswith("tag") else ("return", "collisions_per_agent")
    return [panel(world, lines, metric=metric) for metric in metrics]


def learning_curves() -> dict[str, tuple[int, list[Panel]]]:
    """Each figure's number of columns, and its panels."""
    lossless, low = {"MADDPG": "maddpg", "DDPG": "ddpg"}, (0.1, 0.2)

    def by_pretraining(p: float) -> dict[str, str]:
        lengths = {"0": "_pre0", "4,000": "", "10,000": "_pre10000"}
        return lossless | {f"IA-MARL, {n} pre-training episodes": f"gain_p{p}{word}" for n, word in lengths.items()}

    def by_mask(p: float, other: str) -> dict[str, str]:
        imputers = {"GAIN": f"gain_p{p}_pre10000", other: f"{other}_p{p}"}
        return lossless | imputers | {f"{label}, no mask": f"{name}_nomask" for label, name in imputers.items()}

    def dropping(p: float) -> dict[str, str]:
        return lossless | {"IA-MARL": f"gain_p{p}_pre10000", "Incomplete steps dropped": f"drop_p{p}"}

    by_loss = lossless | {f"IA-MARL, p = {p}": f"gain_p{p}_pre10000" for p in (0.1, 0.2, 0.3)}
    heavy = [
        panel(
            world,
            {"MADDPG": "maddpg"} | {f"residual, {loss}": run for w, loss, run in claims.HEAVY_LOSS if w == world},
            "",
            claims.score(world),
        )
        for world in ("pairs1", "pairs2", "tag5")
    ]
    rules = {"Masked": "masked", "residual": "residual", "Dropped": "drop"}
    lossy = {"No loss": "informarl"} | {f"{label}, p = 0.4": f"informarl_{name}_p0.4" for label, name in rules.items()}
    return {
        "fig2": (2, [panel("pairs1", by_pretraining(p), f", p = {p}") for p in (0.1, 0.2, 0.3, 0.4)]),
        "fig3": (2, [x for n in (3, 4, 5) for x in both(f"tag{n}", by_loss)] + [panel("pairs2", by_loss)]),
        "fig4": (1, [panel("pairs1", by_mask(0.1, "random"), ", p = 0.1")]),
        "fig5": (2, [panel(world, dropping(p), f", p = {p}") for world in ("pairs1", "pairs2") for p in low]),
        "fig6": (2, [panel("pairs1", by_mask(p, other), f", p = {p}") for other in ("random", "token") for p in low]),
        "motivation": (2, both("target3", claims.INPUTS)),
        "baselines": (2, both("target3", BASELINES) + both("target7", BASELINES)),
        "heavy_loss": (2, heavy),
        "navigation_loss": (2, both("target7", lossy)),
    }


def style(k: int) -> dict[str, Any]:
    return {"color": COLOURS[k % 7], "marker": MARKERS[k % 10], "markersize": 4, "linestyle": "-" if k < 7 else "--"}


def draw_curves(results: Results, columns: int, panels: list[Panel], at_least: int = 2) -> Figure | None:
    panels = [x for x in panels if sum(run in results for run in x[2].values()) >= at_least]  # else it compares nothing
    if not panels:
        return None
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.5 * columns, 3.6 * rows), layout="constrained")
    for place, (heading, metric, lines) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, place + 1)
        for k, (label, run) in enumerate(lines.items()):
            if run in results:
                steps, values = results[run].curves["global_step"][0] / 1000, results[run].curves[metric]
                mean, half = curves.interval(values)
                label = f"{label} ({len(values)})".replace("$", r"\$")  # or a folder's name could be read as a formula
                axes.plot(steps, mean, label=" " * label.startswith("_") + label, markevery=(k % 4, 4), **style(k))
                limits = axes.dataLim.frozen()  # a wide interval of few seeds must not flatten every curve
                axes.fill_between(steps, mean - half, mean + half, color=style(k)["color"], alpha=0.15, linewidth=0)
                axes.dataLim.set(limits)
                final = results[run].final
        for k, (name, label) in enumerate(x for x in YARDSTICKS.get(metric, {}).items() if x[0] in final):
            axes.axhline(final[name].mean(), color="0.45", linestyle=(":", "-.")[k], linewidth=1, label=label)
        axes.margins(y=0.1)
        if "listener_ignoring_messages" in final:  # nor must an untrained listener that runs off
            ends = [results[run].curves[metric][:, -1].mean() - 1 for run in lines.values() if run in results]
            bottom = min(1.4 * final["listener_ignoring_messages"].mean(), *ends)
            axes.set_ylim(bottom, axes.dataLim.ymax + 1)
        axes.set(title=heading, xlabel="Thousands of environment steps", ylabel=AXES[metric])
        axes.legend(title="Method (seeds)", fontsize=7, title_fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def draw_kept(results: Results) -> Figure | None:
    if not (sweep := claims.sweep(results)):
        return None
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (schedule, heading) in zip(figure.subplots(1, 2, sharey=True), claims.SCHEDULES.items(), strict=True):
        for k, method in enumerate(SWEEP):
            if points := sweep.get((method, schedule)):
                share, half = (100 * np.array([(1, 0), *points.values()])).T  # with nothing lost, every method is MADDPG
                axes.errorbar(np.array([0, *points]) + 0.004 * (k - 3), share, half, label=method, capsize=2, **style(k))
        axes.axhline(90, color="0.45", linestyle=":", linewidth=1)
        axes.set(
            title=f"Updates {heading}",
            xlabel="Share of records lost, p",
            ylabel=f"Gain kept, % ({claims.seeds(results, 'pairs1_maddpg')} seeds)",
            xlim=(-0.03, 0.93),
        )
        if axes.containers:
            axes.legend(fontsize=8, loc="lower left", ncols=2)
    return figure


def draw_time(results: Results) -> Figure | None:
    """The paper's Fig. 7."""
    found = {w: results[run].final for w in claims.TIMED if (run := f"{w}_gain_p0.1_pre10000") in results}
    if not found:
        return None
    axes, below = Figure(figsize=(7, 3), layout="constrained").subplots(), np.zeros(len(found))
    labels = [f"{claims.title(world)}\n({len(final['return'])} seeds side by side)" for world, final in found.items()]
    for k, part in enumerate(("sampling", "learning", "imputer_training", "imputing")):
        seconds = np.array([final[f"seconds_per_25000_steps/{part}"][0] for final in found.values()])
        axes.barh(labels, seconds, left=below, color=COLOURS[k], label=part.replace("_", " "))
        below += seconds
    axes.set(xlabel="Seconds for 1,000 episodes, per seed")
    axes.legend(fontsize=8)
    return axes.get_figure(root=True)


def is_listed(run: str) -> bool:
    """Whether a figure or table has a place for a run of this name."""
    others = (
        r"tag\d_fixed(predators|prey)|target(3|7|10)_informarl|target3_(informarl_paper|r(vdn|qmix)_(interpolate|drop)_p0\.4)"
    )
    others += r"|(coverage|formation|line)(3_informarl|[37]_rmappo)"
    drawn = {run for _, panels in learning_curves().values() for _, _, lines in panels for run in lines.values()}
    return run in drawn or bool(claims.SWEPT.fullmatch(run) or re.fullmatch(others, run))


def overlays(results: Results) -> dict[str, Figure | None]:
    """For each world in which the user has runs of their own: those, after the main methods."""
    main_methods = {"MADDPG": "maddpg", "DDPG": "ddpg", "IA-MARL, p = 0.2": "gain_p0.2", "InforMARL": "informarl"}
    yours = {run: x.world for run, x in results.items() if not is_listed(run)}
    figures = {}
    for world in set(yours.values()):
        lines = {label: f"{world}_{name}" for label, name in main_methods.items()}
        lines |= {run: run for run in yours if yours[run] == world}
        metrics = [m for m in AXES if all(m in results[run].curves for run in lines.values() if run in results)]
        panels = [(claims.title(world), m, lines) for m in metrics if m != "return" or "prey_return" not in metrics]
        figures["yours_" + re.sub(r"\W+", "_", world)] = draw_curves(results, 2, panels, at_least=1)
    return figures


def main(args: Args) -> None:
    results, out = curves.read(args.runs), args.out.expanduser()
    if not results:
        raise runlog.UserError("Give at least one finished run folder, or a curves.csv.")
    page, table = out / "results.md", out / "curves.csv"
    if page.exists() and not page.read_bytes().startswith(claims.HEADER.encode()):
        raise runlog.UserError(f"{page} was not written by plot.py, and would be replaced. Choose another --out.")
    if table.exists() and (lost := curves.read((str(table),)).keys() - results.keys()):
        raise runlog.UserError(f"{table} holds other runs, such as {min(lost)}. Give it as an input too, or change --out.")
    listed = {run: x for run, x in results.items() if is_listed(run)}
    for run, x in listed.items():
        if x.world != run.split("_")[0] + " self-play" * ("fixed" in run):
            raise runlog.UserError(f"{run} is the name of one of run_all.sh's runs, but it is a run of {x.world}. Rename it.")
    smoke = any(x.final.get("eval_episodes", [100])[0] < 100 for x in listed.values())
    figures = {name: draw_curves(results, *layout) for name, layout in learning_curves().items()}
    figures |= {"fig7": draw_time(results), "kept": draw_kept(results)} | overlays(results)
    (out / "figures").mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        if figure is not None:
            if smoke:
                figure.suptitle("SMOKE RUN: too short to show anything", color=COLOURS[6], weight="bold")
            for suffix in ("png", "pdf")[: 1 + args.pdf]:
                figure.savefig(out / "figures" / f"{name}.{suffix}", dpi=90)
    curves.write_table(results, table)
    page.write_text(claims.page(results, [name for name, figure in figures.items() if figure], smoke), encoding="utf-8")
    print(f"Wrote {page}, {table} and {sum(map(bool, figures.values()))} figures in {out / 'figures'}")


if __name__ == "__main__":
    runlog.cli(main, Args)
