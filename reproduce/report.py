"""Write results.md, curves.csv and the figures. The page's tables come first here, then its text, then `write`."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import baselines_offpolicy
import runlog
from reproduce import claims, compare, curves, experiments, figures
from reproduce.claims import final, plus_minus, seeds, title, with_range
from reproduce.curves import Results
from runlog import UserError

SIGNATURE = "Written by plot.py."  # a page that begins otherwise is someone's own, and is never replaced
# The scores of a navigation run, each with its format.
NAVIGATION = {"return": ".1f", "completion_time": ".3f", "collisions_per_agent": ".2f", "success_rate": ".1%"}
CROWD = "target15_informarl_crowd"
EARLIER_SETTINGS = (
    "both learning rates 0.003 (but 0.01, with noise 0.3, for DDPG on speaker-listener), a discount of 0.95, batches of 1024,"
    " the paper's slowed schedule, observations as they come, weights as `nn.Linear` draws them, and GAIN as in the paper."
    " In tag each seed met opponents of its own, and not the pool"
)
VERDICTS = ("reproduced", "not reproduced", "undecided")


# Tables


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return "Not run."
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def cell(results: Results, run: str, metric: str, style: str = ".1f") -> str:
    """A mean over seeds with its interval."""
    scores = final(results, run, metric)
    if scores is None:
        return ""
    return plus_minus(curves.interval(scores), style)


def kept_cell(results: Results, run: str, lossless: str) -> str:
    return with_range(claims.kept(results[run], results[lossless]), ".0%")


def tally(verdicts: Iterable[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())


def verdict_table(rows: list[claims.Claim], under_paper: Iterable[claims.Claim]) -> str:
    """The last column has the verdicts under the paper's own recipe. It is left out if there are none."""
    introduction = f"Of {len(rows)} claims: {tally(row.verdict for row in rows)}."
    header = ["Claim", "First (seeds)", "Second (seeds)", "Verdict"]
    paper = {claim.words: claim.verdict for claim in under_paper if claim.verdict != "not run"}
    if not paper:
        return f"{introduction} None has been judged under `--recipe paper`.\n\n" + table(header, rows)
    with_paper = [[*row, paper.get(row.words, "")] for row in rows]
    introduction += f" The column `paper` judges {len(paper)} of them under `--recipe paper`: {tally(paper.values())}."
    return introduction + "\n\n" + table([*header, "`paper`"], with_paper)


def overview_table(results: Results) -> str:
    """How each group of claims has fared."""
    all_claims = [*claims.ia_marl_claims(results), *claims.informarl_claims(results)]
    rows = []
    for key, topic in claims.TOPICS.items():
        counts = Counter(claim.verdict for claim in all_claims if claim.words.startswith(key))
        source = f"[IA-MARL](#ia-marl), {key}" if key.startswith("Fig.") else "[InforMARL](#informarl)"
        rows.append([source, topic, *(str(counts[verdict]) for verdict in VERDICTS)])
    return table(["Paper", "What it says", *map(str.capitalize, VERDICTS)], rows)


def rivals_list(results: Results) -> str:
    lines = [f"- {finding}: {'; '.join(places)}." for finding, places in claims.level_rivals(results).items()]
    return "\n".join(lines) or "None is shown to."


def slides_table(results: Results) -> str:
    rows = [claim for claim in claims.slides_claims(results) if claim.verdict != "not run"]
    return table(["Tested with", "Our reward (seeds)", "The slides'", "`paper`"], rows)


def recipes_table(results: Results) -> str:
    """With one pair: each method that has been run under the paper's recipe, beside its run under ours."""
    tuned = {run: result for run, result in results.items() if curves.recipe_of(result) == "tuned"}
    rows = []
    for run in sorted(part_of(results, "paper_figures")):
        method = run.removeprefix("pairs1_paper_")
        scores = [cell(tuned, f"pairs1_{method}", "return"), cell(results, run, "return")]
        rows.append([f"`{method}`", seeds(results, f"pairs1_{method}", run), *scores])
    return table(["Method", "Seeds", "`tuned`", "`paper`"], rows)


def tag_table(results: Results) -> str:
    with_gain = [f"gain_p{p}_pre10000" for p in (0.1, 0.2, 0.3)]
    rows = []
    for size in 3, 4, 5:
        lossless = f"tag{size}_maddpg"
        for method in "maddpg", "ddpg", *with_gain, "residual_p0.5":
            run = f"tag{size}_{method}"
            if all(name in results and curves.meets_pool(results[name]) for name in (run, lossless)):
                sides = [cell(results, run, metric) for metric in ("predator_return", "prey_return")]
                is_comparable = run != lossless and curves.alike(results[run], results[lossless])
                kept = kept_cell(results, run, lossless) if is_comparable else ""
                rows.append([str(size), f"`{method}`", seeds(results, run), *sides, kept])
    return table(["Predators", "Method", "Seeds", "As predators", "As prey", "Gain kept"], rows)


def heavy_loss_table(results: Results) -> str:
    heavy = claims.heavy_loss(results)
    methods = [method for method in claims.METHODS if any(method in runs for runs in heavy.values())]
    rows = []
    for (world, p), runs in heavy.items():
        lossless = f"{world}_heavy_maddpg"
        row = [title(world), str(p), seeds(results, lossless, *runs.values())]
        row += [cell(results, lossless, "return"), f"{claims.floor(results[lossless]):.1f}"]
        for method in methods:
            row.append(kept_cell(results, runs[method], lossless) if method in runs else "")
        rows.append(row)
    return table(["World", "p", "Seeds", "MADDPG, no loss", "Floor", *(f"`{method}`" for method in methods)], rows)


def sweep_table(results: Results) -> str:
    sweep = claims.sweep(results)
    rates = sorted(set().union(*sweep.values()))
    rows = []
    for method in claims.METHODS:
        if method in sweep:
            kept = sweep[method]
            rows.append([f"`{method}`", *(with_range(kept[p], ".0%") if p in kept else "" for p in rates)])
    return table(["Method", *(f"p = {p}" for p in rates)], rows)


def imputation_table(results: Results) -> str:
    rows = []
    for p in 0.2, 0.4, 0.6:
        residual = final(results, f"pairs1_residual_p{p}", "imputation_rmse_observation")
        gain = final(results, f"pairs1_gain_p{p}", "imputation_rmse_observation")
        if residual is not None and gain is not None:
            errors = [plus_minus(curves.interval(x), ".3f") for x in (residual, gain)]
            ratio = curves.kept(residual, gain, floor=0)
            rows.append([str(p), *errors, with_range(ratio, ".2f")])
    return table(["p", "`residual`", "`gain`", "Ratio"], rows)


def navigation_table(results: Results, runs: dict[str, str]) -> str:
    """A row for each run, under its label."""
    rows = []
    for label, run in runs.items():
        if run in results:
            steps = round(results[run].curves["global_step"][0, -1], -4)
            cells = [cell(results, run, metric, style) for metric, style in NAVIGATION.items()]
            rows.append([label, seeds(results, run), f"{steps / 1000:,.0f}k", *cells])
    return table(["Method", "Seeds", "Steps", "Reward", "Completion time", "Collisions", "Success"], rows)


def methods_table(results: Results, world: str, methods: dict[str, str]) -> str:
    runs = {label: f"{world}_{method}" for label, method in methods.items()}
    return navigation_table(results, runs)


def navigation_loss_table(results: Results) -> str:
    runs = {"InforMARL, 7 agents, no loss": "target7_informarl"}
    for rule in "masked", "residual", "drop":
        runs[f"The same, p = 0.4, `{rule}`"] = f"target7_informarl_{rule}_p0.4"
    for algo in "rvdn", "rqmix":
        runs[f"{algo.upper()}, 3 agents, no loss"] = f"target3_{algo}"
        for rule in "interpolate", "drop":
            runs[f"{algo.upper()}, p = 0.4, `{rule}`"] = f"target3_{algo}_{rule}_p0.4"
    return navigation_table(results, runs)


def four_means(results: Results, run: str, prefix: str = "") -> str:
    """All the scores of a navigation run in one cell. With the prefix "tested7/", those of its test with 7 agents."""
    means = []
    for metric, style in NAVIGATION.items():
        scores = final(results, run, prefix + metric)
        if scores is not None:
            means.append(format(scores.mean(), style))
    return " / ".join(means)


def transfer_table(results: Results) -> str:
    rows = []
    for tested in 3, 7, 10, 15:
        cells = [four_means(results, f"target{trained}_informarl", f"tested{tested}/") for trained in (3, 7, 10)]
        if any(cells):
            rows.append([str(tested), *cells])
    return table(["Tested with", "Trained with 3", "7", "10"], rows)


def task_table(results: Results) -> str:
    rows = []
    for task in experiments.TASKS:
        for size in 3, 7:
            informarl = four_means(results, f"{task}3_informarl", f"tested{size}/")
            rmappo = four_means(results, f"{task}{size}_rmappo")
            if informarl or rmappo:
                rows.append([title(f"{task}{size}"), informarl, rmappo])
    return table(["Task", "InforMARL, trained with 3", "RMAPPO, trained at this size"], rows)


def coordination_table(results: Results) -> str:
    rows = []
    for task in experiments.TASKS:
        run = f"{task}5_informarl"
        for size in range(3, 8):
            settled = final(results, run, f"tested{size}/settled_rate")
            if settled is not None:
                rows.append([title(f"{task}{size}"), four_means(results, run, f"tested{size}/"), f"{settled.mean():.1%}"])
    return table(["Tested on", "Reward / completion time / collisions / success", "Settled at the last step"], rows)


def crowd_table(results: Results) -> str:
    worlds = {
        "3": "3 agents",
        "7": "7 agents",
        "15": "15 agents",
        "_cluttered": "15 agents, 6 obstacles",
        "_swarm": "1,000 agents, 300 obstacles, `--arena-size 10`",
    }
    styles = {"return": ".1f", "collisions_per_agent": ".3f", "success_rate": ".1%", "safe_arrival_rate": ".1%"}
    rows = []
    for test, words in worlds.items():
        cells = [cell(results, CROWD, f"tested{test}/{metric}", style) for metric, style in styles.items()]
        if any(cells):
            rows.append([words, *cells])
    return table(["Tested with", "Reward", "Collisions", "Success", "Safe arrivals"], rows)


# The page


def in_words(chosen: list[str], among: list[str]) -> str:
    """Name some of a section's runs. A world or an experiment whose runs are all chosen stands for them."""
    if len(chosen) == len(among):
        return "These runs"
    names = []
    for group in sorted({group_of(run) for run in chosen}):
        members = sorted(run for run in among if group_of(run) == group)
        if set(members) <= set(chosen):
            names.append(f"{group}_*")
        else:
            names += [run for run in members if run in chosen]
    return "The runs " + ", ".join(f"`{name}`" for name in names)


def group_of(run: str) -> str:
    """tag3 for tag3_ddpg, and pairs1_heavy for pairs1_heavy_maddpg."""
    world, method, *_ = run.split("_")
    return f"{world}_heavy" if method == "heavy" else world


def note(results: Results, runs: list[str], is_outdated: Callable[[curves.Result], bool], words: str) -> str:
    """One line on those of a section's runs that today's run_all.sh would make otherwise, if there are any."""
    outdated = [run for run in runs if is_outdated(results[run])]
    if not outdated:
        return ""
    return f"**{in_words(outdated, runs)} {words}"


def lookahead_note(results: Results) -> str:
    runs = [run for run in results if run.startswith("target") and not run.endswith("_paper")]
    words = "on Target had `--lookahead none`.** `bash run_all.sh` uses the default, which collides less."
    return note(results, runs, lambda run: not curves.has_lookahead(run), words)


def exploration_note(results: Results) -> str:
    runs = [run for run in results if any(f"_{algo}" in run for algo in baselines_offpolicy.METHODS)]
    default = baselines_offpolicy.Args.exploration_steps
    words = "of off-policy baselines explored for longer than the default,** which [learns sooner](baselines.md#exploration)."
    return note(results, runs, lambda run: (run.settings or {}).get("exploration_steps") != default, words)


def rule_note(results: Results) -> str:
    runs = list(part_of(results, "tasks"))
    words = "had `--assignment rule`,** so a fixed rule did the coordinating, also in the claims above."
    return note(results, runs, lambda run: curves.LEARNT not in run.final, words)


def settings_note(results: Results, kinds: tuple[str, ...] = ("pairs", "tag")) -> str:
    runs = [run for run in results if run.startswith(kinds) and "_heavy_" not in run]
    words = f"were made with earlier settings:** {EARLIER_SETTINGS}. `bash run_all.sh` uses the default recipe."
    return note(results, runs, lambda run: curves.HAS_RECIPE not in run.final, words)


def episodes_note(results: Results) -> str:
    words = "were scored on other episodes for each seed,** and not on the fixed test. That widens their intervals."
    return note(results, list(results), lambda run: curves.FIXED_TEST not in run.final, words)


def navigation_notes(results: Results) -> str:
    return "\n\n".join([lookahead_note(results), exploration_note(results), episodes_note(results)])


def part_of(results: Results, *chosen: str) -> Results:
    """The runs of these experiments, so that a section's notes name no others."""
    names = {run.name for experiment in chosen for run in experiments.EXPERIMENTS[experiment]}
    return {name: result for name, result in results.items() if name in names}


def page(results: Results, drawn: list[str], smoke: bool) -> str:
    """The text of results.md. `drawn` names the figures that exist."""

    def show(*names: str) -> str:
        return "\n\n".join(f"![{name}](figures/{name}.png)" for name in names if name in drawn)

    warning = "**This is a smoke run. It is too short to show anything.**" if smoke else ""
    swept = [run for run in results if claims.SWEPT.fullmatch(run)]
    baselines = claims.BASELINES | {"InforMARL, `paper`": "informarl_paper"}
    text = f"""<!-- {SIGNATURE} Edit reproduce/report.py, not this page. -->
# Results

{warning}

Each paper's claims are split into comparisons of two methods, and [each is judged](#how-a-claim-is-judged). This
table counts the verdicts, and p is the share of records lost. The sections below give every comparison, and
say in bold where a run had other settings than the default recipes.

{overview_table(results)}

### Where a simple rival does as well

In each of these, the rival *matches* the learnt method or beats it. `drop` has no imputer, and learns from complete
steps alone. [The other names](imputers.md) are imputers.

{rivals_list(results)}

## How a claim is judged

A score is the return per agent without exploration, on a test of 500 episodes that are the same for every seed and
method. Tables give its mean over seeds, with a 95% interval. Curves show the same on 100 other episodes, and leave out
GAIN's pre-training. In tag each side meets [a pool of five fixed opponents](ia-marl.md#tag).

The *floor* is the score of a listener that ignores messages or, in tag, of random predators against the fixed prey.
The *gain* is how far MADDPG ends above the floor when nothing is lost. A method that gets half as far *keeps* 50%.
Such a share comes with Fieller's 95% interval, if the seeds bound it.

Each claim compares two methods. We take Welch's 95% interval for the difference of their means. The claim is
*reproduced* if the whole interval agrees with it, and *not reproduced* if none of it does. Otherwise it is *undecided*
at this number of seeds.

One method *beats* another if it scores higher. It *matches* the other if it falls short by less than a margin, and
*trails* if it falls short by more. The margin is a tenth of the gain, of lossless MADDPG's return as prey, or of a
completion time. For a return in navigation it is 2%, the widest gap in the InforMARL slides' own table of transfer.
An undecided *beats* is not reproduced if its whole interval lies within that margin, since the two methods then tie.

Nothing corrects for the number of claims. An interval covers the luck of training, and not the choice of test episodes.

## Beyond the papers

### Heavy loss

Each method's column gives the share of the gain that it keeps under the default recipe. No imputer is pre-trained.
All update equally often. `bash run_all.sh --only heavy_loss` makes these runs, of 600,000 steps each. Where two numbers
of seeds are given, `drop` and `interpolate` have the smaller.

{episodes_note(part_of(results, "heavy_loss"))}

{heavy_loss_table(results)}

{show("heavy_loss")}

### Where each method breaks

{settings_note(results, ("pairs1",))}

This is the share of the gain that each method keeps with one speaker-listener pair, over {seeds(results, *swept)} seeds.
Each has the steps that MADDPG needs without loss, so a method that is only slower keeps less. GAIN alone is pre-trained,
on 4,000 episodes.

{sweep_table(results)}

{show("kept")}

The next table gives the root-mean-square error of the imputed observations. It is measured on fresh episodes, at the
end of those runs.

{imputation_table(results)}

### Tag against the pool

The last column is the share of the predators' gain that a method keeps. The names are [those of the claims](#ia-marl).

{tag_table(results)}

### Crowds

One policy, trained by `informarl.py --recipe crowd`, meets each of these worlds on Target, over {seeds(results, CROWD)} seeds.
An episode is a *success* if every agent arrives. An agent's arrival is *safe* if it never touches anything. For scale, a
planner that searches four steps ahead and knows its neighbours' plans has a reward of 79.3, 79.0 and 76.2 with 3, 7 and
15 agents, and 0.06, 0.11 and 0.18 collisions. It is not part of this project.

{episodes_note(part_of(results, "crowds"))}

{crowd_table(results)}

### Navigation under loss

`masked` has no imputer: each agent learns from those of its own steps that arrived.

{navigation_notes(part_of(results, "navigation_loss"))}

{navigation_loss_table(results)}

{show("navigation_loss")}

## InforMARL

Every method has the features and reward terms of the `tuned` recipe, except in the row marked `paper`. RVDN and RQMIX
train on the sum of the agents' rewards. *Sample complexity* compares the mean return over the whole learning curve,
which is higher for a method that learns sooner.

{navigation_notes(part_of(results, "motivation", "baselines", "paper_recipe", "scalability", "tasks"))}

{verdict_table(list(claims.informarl_claims(results)), claims.motivation_claims(results, paper=True))}

### The paper's recipe

Does `--recipe paper`, trained with 3 agents, match the rewards on the slides?

{slides_table(results)}

### The motivating experiment

RMAPPO learns Target with 3 agents. The rows differ in what an agent is given as its input.

{methods_table(results, "target3", claims.INPUTS)}

{show("motivation")}

### Baselines on Target, 3 agents

{methods_table(results, "target3", baselines)}

### Baselines on Target, 7 agents

{methods_table(results, "target7", baselines)}

{show("baselines")}

### Scalability

A policy is trained with one number of agents and tested with another. A cell gives
reward / completion time / collisions / success, each a mean over {seeds(results, *part_of(results, "scalability"))} seeds.

{transfer_table(results)}

### The other tasks

{rule_note(results)}

The cells are as in the last table, and the claims above give each run's number of seeds.

{task_table(results)}

### Learnt coordination

Here the network chooses each agent's place. One policy for each task is trained with 5 agents for 400,000 steps. The
cells are means over {seeds(results, *part_of(results, "coordination"))} seeds.

{episodes_note(part_of(results, "coordination"))}

{coordination_table(results)}

## IA-MARL

{settings_note(results)}

A name says how a run was made. `gain_p0.2_pre10000` imputes with GAIN at p = 0.2, after 10,000 episodes of
pre-training; without `pre` there are 4,000. `nomask` is the paper's simple-IA-MARL, which learns from every step.
`maddpg` and `ddpg` lose nothing. In tag the score is the predators'.

The paper's text gives no loss rates or pre-training for Figs. 5 and 6, so those are our choice. Methods are compared
after equal steps, as many as lossless MADDPG needs to level off. So one that *trails* may only be slower: see whether
its curve still rises. The times of Fig. 7 are for 1,000 episodes of one seed.

{verdict_table(list(claims.ia_marl_claims(results)), claims.ia_marl_claims(results, paper=True))}

{table(["Claim on time", "First", "Second", "Verdict"], list(claims.timing_claims(results)))}

{show("fig2", "fig3", "fig4", "fig5", "fig6", "fig7")}

### Scores under the paper's recipe

These are the returns behind the column `paper`, with one pair. That recipe learns more slowly, and has
{experiments.MORE_STEPS:,} steps where `tuned` has {experiments.STEPS["pairs1"]:,}.

{recipes_table(results)}
"""
    yours = sorted(name for name in drawn if name.startswith("yours"))
    if yours:
        text += "\n## Your runs\n\n[compare.md](compare.md) judges them against ours.\n\n"
        if settings_note(results):
            text += "Some of our IA-MARL runs have [earlier settings](#ia-marl) than today's defaults.\n\n"
        text += show(*yours)
    return re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n"  # whatever was left out has left empty lines


def check(results: Results, out: Path, outdated: Collection[str]) -> None:
    """Refuse what would mislead, or would destroy something in `out`."""
    if not results:
        raise UserError("Give at least one finished run folder, or a curves.csv.")
    for name in "results.md", "compare.md", "compare.tex":
        if (out / name).exists() and SIGNATURE.encode() not in (out / name).read_bytes()[:40]:
            raise UserError(f"{out / name} was not written by plot.py, and would be replaced. Choose another --out.")
    old_table = out / "curves.csv"
    if old_table.exists():
        for run, earlier in curves.read([old_table], outdated).items():
            if run not in results or results[run].world != earlier.world:
                raise UserError(f"{old_table} holds other runs, such as {run}. Give it as an input too, or change --out.")
        for _, cells in curves.table_rows(old_table):
            for column in cells.keys() - {*curves.COLUMNS, "settings"}:
                if cells[column]:
                    raise UserError(f"{old_table} would lose its column {column!r}. Move that table, or change --out.")


def write(inputs: Iterable[str | Path], out: Path, pdf: bool = False, outdated: Collection[str] = ()) -> None:
    """Read run folders and tables, and write everything that can be made from them into the folder `out`.

    Whatever a table holds of the `outdated` runs is dropped.
    """
    results = curves.read(inputs, outdated)
    check(results, out, outdated)

    ours = {run: result for run, result in results.items() if run in experiments.NAMES}
    yours = {run: result for run, result in results.items() if run not in ours}
    current = {run: result for run, result in ours.items() if run not in experiments.RETIRED}
    smoke = any(result.final.get("eval_episodes", [100])[0] < 100 for result in ours.values())  # --quick has 10

    drawn = figures.draw_all(results, list(yours))
    pages = {"curves.csv": curves.as_table(results), "results.md": page(current, list(drawn), smoke)}
    if yours:
        tables = compare.tables(ours, yours)
        pages["compare.md"] = f"<!-- {SIGNATURE} -->\n{compare.as_markdown(tables)}"
        pages["compare.tex"] = f"% {SIGNATURE}\n{compare.as_latex(tables)}"
    fix = "Free some space, or choose another --out."
    try:
        (out / "figures").mkdir(parents=True, exist_ok=True)
        for name, figure in drawn.items():
            if smoke:
                figure.suptitle("SMOKE RUN: too short to show anything", color=figures.COLOURS[-1], weight="bold")
            figure.savefig(out / "figures" / f"{name}.png", dpi=90)
            if pdf:
                figure.savefig(out / "figures" / f"{name}.pdf", dpi=90)
    except OSError as error:
        raise UserError(f"Could not write the figures in {out}: {error}. {fix}") from error
    # A failed write leaves the old table whole. It may have been an input, and the only copy of its runs.
    for name, text in pages.items():
        with runlog.replacing(out / name, fix=fix) as file:
            file.write(text)
    print(f"Wrote {', '.join(pages)} and {len(drawn)} figures in {out}")
