"""Every run that reproduces the two papers, by experiment. `bash run_all.sh --dry-run` prints their commands.

Maddpg, Navigation   one run of each paper's kind; its fields give its name and its flags
EXPERIMENTS          the runs behind each figure or table; a run that several of them share is made once
PROTOCOLS            how many seeds and steps those runs get
Job                  a run under a protocol: a command
"""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import tyro

import baselines_offpolicy
import baselines_onpolicy
import ia_marl
import informarl
import play
import runlog


class Protocol(NamedTuple):
    main_seeds: int  # with one speaker-listener pair, and for the headline methods under heavy loss
    other_seeds: int  # for IA-MARL's other runs
    navigation_seeds: int
    paper_steps: int  # of InforMARL's `paper` recipe
    smoke: bool = False  # cut every run down to seconds
    fast_matmul: bool = False


PROTOCOLS = {
    "full": Protocol(main_seeds=10, other_seeds=10, navigation_seeds=5, paper_steps=2_000_000),
    "few-seeds": Protocol(main_seeds=10, other_seeds=3, navigation_seeds=3, paper_steps=800_000),
    "quick": Protocol(main_seeds=2, other_seeds=2, navigation_seeds=2, paper_steps=2_000_000, smoke=True),
}

# These come last in a smoke run's command. Where a flag comes twice, the later one holds.
SMOKE_MADDPG = (
    "--total-timesteps 2000 --eval-every 500 --eval-episodes 10 --pretrain-episodes 20 --batch-size 64 "
    "--learning-starts 0 --update-every 100"
)
SMOKE_NAVIGATION = "--total-timesteps 1600 --eval-every 400 --eval-episodes 10 --num-envs 16"
SMOKE_TEST = "--episodes 10"


class Job(NamedTuple):
    """One command. It trains a run, or, if its script is play, tests a finished one."""

    name: str
    script: str
    flags: list[str]

    def value_of(self, flag: str, default: str = "") -> str:
        if flag not in self.flags:
            return default
        return self.flags[self.flags.index(flag) + 1]

    def settings(self) -> ia_marl.Args | informarl.Args | play.Args:
        """Its flags as its script parses them today, defaults included."""
        recipe = self.value_of("--recipe", "tuned")
        schema: type[ia_marl.Args | informarl.Args | play.Args]
        if self.script == "play":
            schema = play.Args
        elif self.script == "ia_marl":
            schema = ia_marl.RECIPES[recipe]
        elif self.script == "informarl":
            schema = informarl.RECIPES[recipe]
        elif self.script == "baselines_onpolicy":
            schema = baselines_onpolicy.flags(self.value_of("--algo"), recipe)
        else:
            schema = baselines_offpolicy.flags(self.value_of("--algo"), recipe)
        return tyro.cli(schema, args=self.flags)

    def inputs(self) -> list[str]:
        """The runs that must finish first. A test needs the run that it tests."""
        return [flag.removesuffix("/policy.pt") for flag in self.flags if flag.endswith("/policy.pt")]


def kind_and_size(world: str) -> tuple[str, int]:
    """("tag", 3) for tag3."""
    kind = world.rstrip("0123456789")
    return kind, int(world.removeprefix(kind))


# 1. The two kinds of run

Imputer = Literal["gain", "residual", "interpolate", "mean", "random", "token"]
Method = Imputer | Literal["maddpg", "ddpg", "drop"]
METHOD_FLAGS = {  # of the methods that are no imputer
    "maddpg": "",
    "ddpg": "--critic local",
    "drop": "--update-rule drop",
}
# In this many steps MADDPG levels off, or nearly, when nothing is lost.
# Heavy loss and the paper's recipe are slower, and get more.
STEPS = {"pairs1": 200_000, "pairs2": 300_000, "tag3": 400_000, "tag4": 500_000, "tag5": 600_000}
MORE_STEPS = 600_000


@dataclass(frozen=True)
class Maddpg:
    """A run of ia_marl.py."""

    world: str  # pairs2, tag3
    method: Method
    p: float = 0  # the share of records lost
    pretraining: int | None = None  # episodes; None gives GAIN the 4,000 of the paper's figures, except under heavy loss
    masked: bool = True  # False is the paper's simple-IA-MARL
    paper: bool = False  # it has the paper's recipe
    heavy: bool = False  # it belongs to the heavy_loss experiment
    learning_starts: int | None = None

    @property
    def name(self) -> str:
        words = [self.world]
        if self.heavy:
            words.append("heavy")
        if self.paper:
            words.append("paper")
        words.append(self.method)
        if self.p:
            words.append(f"p{self.p}")
        if self.pretraining is not None:
            words.append(f"pre{self.pretraining}")
        if not self.masked:
            words.append("nomask")
        return "_".join(words)

    def seeds(self, protocol: Protocol) -> int:
        is_main = self.method not in ("drop", "interpolate") if self.heavy else self.world == "pairs1"
        return protocol.main_seeds if is_main else protocol.other_seeds

    def jobs(self, protocol: Protocol) -> Iterator[Job]:
        kind, size = kind_and_size(self.world)
        if kind == "pairs":
            flags = [f"--num-pairs {size}"]
        else:
            flags = [f"--env-id tag --num-predators {size} --eval-every 50000"]
        if self.paper:
            flags.append("--recipe paper")
        elif kind == "tag":
            flags.append("--recipe tag")

        steps = MORE_STEPS if self.heavy or self.paper else STEPS[self.world]
        flags.append(f"--num-seeds {self.seeds(protocol)} --total-timesteps {steps}")
        flags.append(METHOD_FLAGS.get(self.method, f"--imputer {self.method}"))
        if self.p:
            flags.append(f"--p-missing {self.p}")
        if self.pretraining is not None:
            flags.append(f"--pretrain-episodes {self.pretraining}")
        elif self.method == "gain" and not self.heavy:
            flags.append("--pretrain-episodes 4000")
        if not self.masked:
            flags.append("--update-rule all")
        if self.learning_starts is not None:
            flags.append(f"--learning-starts {self.learning_starts}")
        if protocol.fast_matmul:
            flags.append("--fast-matmul")
        if protocol.smoke:
            flags.append(SMOKE_MADDPG)
        if protocol.smoke and self.heavy and self.method == "drop":
            flags.append("--total-timesteps 16000")  # as few as one step in 15,000 is complete
        yield Job(self.name, "ia_marl", " ".join(flags).split())


@dataclass(frozen=True)
class Navigation:
    """A run of InforMARL, or of one of its baselines."""

    world: str  # target7, coverage3
    label: str
    flags: str = ""
    script: Literal["informarl", "baselines_onpolicy", "baselines_offpolicy"] = "informarl"
    tested_with: tuple[int, ...] = ()  # once trained, it is played with each of these numbers of agents
    tested_in: tuple[tuple[str, str], ...] = ()  # and in these further worlds, each a name and flags of play.py
    full_length: bool = False  # it has the protocol's `paper_steps`

    @property
    def name(self) -> str:
        return f"{self.world}_{self.label}"

    def jobs(self, protocol: Protocol) -> Iterator[Job]:
        task, agents = kind_and_size(self.world)
        flags = [self.flags]
        if self.full_length:
            flags.append(f"--total-timesteps {protocol.paper_steps}")
        flags.append(f"--env-id {task} --num-agents {agents} --num-seeds {protocol.navigation_seeds}")
        if protocol.smoke:
            flags.append(SMOKE_NAVIGATION)
        yield Job(self.name, self.script, " ".join(flags).split())

        sizes = [(str(others), f"--num-agents {others}") for others in self.tested_with]
        for test, world in *sizes, *self.tested_in:
            flags = [f"{self.name}/policy.pt {world}"]
            if protocol.smoke:
                flags.append(SMOKE_TEST)
            yield Job(f"{self.name}/tested{test}", "play", " ".join(flags).split())


# 2. IA-MARL's figures


def lossless(world: str) -> list[Maddpg]:
    return [Maddpg(world, "maddpg"), Maddpg(world, "ddpg")]


def fig2() -> Iterator[Maddpg]:
    """How much pre-training GAIN needs."""
    yield from lossless("pairs1")
    for p in 0.1, 0.2, 0.3, 0.4:
        for episodes in 0, None, 10_000:
            yield Maddpg("pairs1", "gain", p, pretraining=episodes)


def fig3() -> Iterator[Maddpg]:
    """Larger teams."""
    for world in "pairs2", "tag3", "tag4", "tag5":
        yield from lossless(world)
        for p in 0.1, 0.2, 0.3:
            yield Maddpg(world, "gain", p, pretraining=10_000)


def fig4() -> Iterator[Maddpg]:
    """With and without the mask, and a good imputer."""
    yield from lossless("pairs1")
    for masked in True, False:
        yield Maddpg("pairs1", "gain", 0.1, pretraining=10_000, masked=masked)
        yield Maddpg("pairs1", "random", 0.1, masked=masked)


def fig5() -> Iterator[Maddpg]:
    """Against dropping incomplete steps."""
    for world in "pairs1", "pairs2":
        yield from lossless(world)
        for p in 0.1, 0.2:
            yield Maddpg(world, "gain", p, pretraining=10_000)
            yield Maddpg(world, "drop", p)


def fig6() -> Iterator[Maddpg]:
    """Against simple imputers."""
    yield from lossless("pairs1")
    for p in 0.1, 0.2:
        for masked in True, False:
            yield Maddpg("pairs1", "gain", p, pretraining=10_000, masked=masked)
            yield Maddpg("pairs1", "random", p, masked=masked)
            yield Maddpg("pairs1", "token", p, masked=masked)


def fig7() -> Iterator[Maddpg]:
    """Where the time goes."""
    for world in "pairs1", "tag3", "tag4":
        yield Maddpg(world, "gain", 0.1, pretraining=10_000)


def paper_figures() -> Iterator[Maddpg]:
    """The runs with one pair again, under the paper's own recipe."""
    for run in *fig2(), *fig4(), *fig5(), *fig6():
        if run.world == "pairs1":
            yield dataclasses.replace(run, paper=True)


# 3. InforMARL's

SHORT = "--total-timesteps 200000 --eval-every 10000"
RMAPPO = "--information global --gru"
TASKS = ("coverage", "formation", "line")
INPUTS = {  # RMAPPO with more or less of the world as its input
    "rmappo": RMAPPO,
    "local": "--information local --gru",
    **{f"nearest{k}": f"--information neighbourhood --neighbourhood-size {k} --gru" for k in (1, 3, 5)},
}


def motivation() -> Iterator[Navigation]:
    for label, flags in INPUTS.items():
        yield Navigation("target3", label, f"{flags} {SHORT}")


def baselines() -> Iterator[Navigation]:
    for world in "target3", "target7":
        yield Navigation(world, "informarl_short", SHORT)
        yield Navigation(world, "rmappo", f"{RMAPPO} {SHORT}")
        yield Navigation(world, "gpg_static", f"--algo gpg --static-graph {SHORT}", "baselines_onpolicy")
        for algo in "gpg", "emp":
            yield Navigation(world, algo, f"--algo {algo} {SHORT}", "baselines_onpolicy")
        for algo in "rmaddpg", "rmatd3", "rvdn", "rqmix", "dgn_atoc":
            yield Navigation(world, algo, f"--algo {algo} {SHORT}", "baselines_offpolicy")


def paper_recipe() -> Iterator[Navigation]:
    """InforMARL's 3-agent policy and the motivating experiment, under the paper's own recipe."""
    yield Navigation("target3", "informarl_paper", "--recipe paper", tested_with=(3, 7, 10, 15), full_length=True)
    for label, flags in INPUTS.items():
        yield Navigation("target3", f"{label}_paper", f"--recipe paper {flags} --total-timesteps 800000")


def scalability() -> Iterator[Navigation]:
    for world in "target3", "target7", "target10":
        yield Navigation(world, "informarl", tested_with=(3, 7, 10, 15))


def tasks() -> Iterator[Navigation]:
    for task in TASKS:
        yield Navigation(f"{task}3", "informarl", tested_with=(3, 7))
        yield Navigation(f"{task}3", "rmappo", RMAPPO)
        yield Navigation(f"{task}7", "rmappo", RMAPPO)


# 4. Beyond the papers


def coordination() -> Iterator[Navigation]:
    for task in TASKS:
        yield Navigation(f"{task}5", "informarl", "--total-timesteps 400000", tested_with=(3, 4, 5, 6, 7))


def crowds() -> Iterator[Navigation]:
    cluttered = "_cluttered", "--num-agents 15 --num-obstacles 6"
    swarm = "_swarm", "--num-agents 1000 --num-obstacles 300 --arena-size 10 --episodes 10"
    yield Navigation("target15", "informarl_crowd", "--recipe crowd", tested_with=(3, 7, 15), tested_in=(cluttered, swarm))


def kept() -> Iterator[Maddpg]:
    """Each method meets more and more loss, in the steps that MADDPG needs without any."""
    yield Maddpg("pairs1", "maddpg")
    rates: dict[Method, list[float]] = {
        "token": [0.1, 0.2],
        "random": [0.1, 0.2],
        "mean": [0.2],
        "gain": [0.1, 0.2, 0.3, 0.4, 0.6],
        "drop": [0.1, 0.2, 0.4, 0.6],
        "interpolate": [0.4, 0.6],
        "residual": [0.2, 0.4, 0.6],
    }
    for method in rates:
        for p in rates[method]:
            yield Maddpg("pairs1", method, p)


def heavy_loss() -> Iterator[Maddpg]:
    # `drop` keeps so few steps that it might never reach its first update. Its own start puts that near the others'.
    for world, p, start_of_drop in ("pairs1", 0.8, 41), ("pairs1", 0.9, 10), ("pairs2", 0.7, 1), ("pairs3", 0.5, 1):
        yield Maddpg(world, "maddpg", heavy=True)
        yield Maddpg(world, "residual", p, heavy=True)
        yield Maddpg(world, "interpolate", p, heavy=True)
        yield Maddpg(world, "drop", p, heavy=True, learning_starts=start_of_drop)
    yield Maddpg("pairs1", "gain", 0.4, heavy=True)


def tag_loss() -> Iterator[Maddpg]:
    yield Maddpg("tag5", "maddpg")
    yield Maddpg("tag5", "residual", 0.5)


def navigation_loss() -> Iterator[Navigation]:
    lossy = "--p-missing 0.4"
    yield Navigation("target7", "informarl")
    yield Navigation("target7", "informarl_masked_p0.4", lossy)
    yield Navigation("target7", "informarl_residual_p0.4", f"{lossy} --imputer residual")
    yield Navigation("target7", "informarl_drop_p0.4", f"{lossy} --update-rule drop")
    for algo in "rvdn", "rqmix":
        flags = f"--algo {algo} {SHORT}"
        yield Navigation("target3", algo, flags, "baselines_offpolicy")
        yield Navigation("target3", f"{algo}_interpolate_p0.4", f"{flags} {lossy}", "baselines_offpolicy")
        yield Navigation("target3", f"{algo}_drop_p0.4", f"{flags} {lossy} --update-rule drop", "baselines_offpolicy")


EXPERIMENTS: dict[str, list[Maddpg | Navigation]] = {
    experiment.__name__: list(experiment())
    for experiment in (fig2, fig3, fig4, fig5, fig6, fig7, paper_figures)
    + (motivation, baselines, paper_recipe, scalability, tasks)
    + (coordination, crowds, kept, heavy_loss, tag_loss, navigation_loss)
}


def jobs_of(experiments: Iterable[str], protocol: Protocol) -> list[Job]:
    """The jobs of these experiments, each once."""
    jobs = []
    for experiment in experiments:
        for run in EXPERIMENTS[experiment]:
            for job in run.jobs(protocol):
                if job not in jobs:
                    jobs.append(job)
    return jobs


# 5. Which runs are ours

# A table of format 1 also holds these, which no experiment makes any more. They are kept, but no verdict rests on them.
RETIRED = {
    *(f"tag{size}_fixed{side}" for size in (3, 4, 5) for side in ("predators", "prey")),
    *(f"pairs1_{method}_p0.2_every100" for method in ("gain", "mean", "random", "residual", "token")),
    *(f"pairs1_{method}_p{p}_every100" for method in ("drop", "gain", "interpolate", "residual") for p in (0.4, 0.6)),
    *(f"pairs1_{method}_p0.7_every100" for method in ("drop", "interpolate", "residual")),
    "pairs1_interpolate_p0.8_every100",
    "pairs1_residual_p0.7",
    "pairs1_residual_p0.8_every100",
    "pairs1_residual_p0.9_every100",
    "pairs1_residual_p0.4_every100_bursts5",
    "pairs2_residual_p0.4_every100",
    "tag5_residual_p0.3_every100",
    "tag5_residual_p0.3_every100_nomask",
}
NAMES = {job.name for job in jobs_of(EXPERIMENTS, PROTOCOLS["full"]) if job.script != "play"} | RETIRED

# The flags that say which run a folder holds. The others' defaults have changed since folders of format 1 were made.
DEFINING = set(
    "env_id num_pairs num_predators num_agents algo static_graph information neighbourhood_size features "
    "gru reward critic imputer update_rule p_missing p_missing_per_agent burst_length lose "
    "total_timesteps eval_episodes".split()
)
# The learner of format 1 was slower, and its runs had these lengths.
FORMAT_1_STEPS = {"pairs1": 600_000, "pairs2": 600_000, "tag3": 600_000, "tag4": 900_000, "tag5": 1_200_000}


def differences(name: str, settings: dict[str, Any], is_format_1: bool) -> str:
    """In words, how a folder's stored settings differ from those of our run of that name, under every protocol."""
    if name in RETIRED:
        return "" if is_format_1 else "no experiment makes that run any more"
    world, *_ = name.split("_")
    found = []
    for protocol in PROTOCOLS.values():
        (job,) = (job for job in jobs_of(EXPERIMENTS, protocol) if job.name == name)
        if settings["script"] != job.script:
            return f"ours is a run of {job.script}.py"
        ours = job.settings()
        ours_as_stored = dataclasses.asdict(ours)
        may_differ = {"num_seeds", "fast_matmul"}
        if is_format_1:
            may_differ |= ours_as_stored.keys() - DEFINING
        if is_format_1 and settings["total_timesteps"] == FORMAT_1_STEPS.get(world):
            may_differ.add("total_timesteps")
        theirs = settings | {flag: ours_as_stored[flag] for flag in may_differ & ours_as_stored.keys()}
        del theirs["script"]
        found.append(runlog.differences(theirs, ours, extending=False))
        if not found[-1]:
            return ""
    return min(found, key=len)
