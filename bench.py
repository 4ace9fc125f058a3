"""Speed and memory of every feature, through the commands that users type (docs/speed.md).

    python bench.py --only maddpg --peer "agilerl speaker_listener=python my_driver.py"

Each case is a fresh process, pinned to one core unless its name says otherwise, so this needs Linux.
Trust the ratios more than the rates: a machine drifts from run to run.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import envs
import ia_marl

HERE = Path(__file__).parent
MPE2 = "mpe2.simple_speaker_listener_v4"
SCENARIOS = ("speaker_listener", "tag", *envs.TASKS)
BATCHES = (4, 4096)  # worlds that a simulator steps at once

# Each case pins its work, so that a lighter default recipe cannot count as speed. Of a flag that comes twice, the later
# one holds. MADDPG's is the paper's, which the other libraries do too: it has none of the terms that our recipe adds.
MADDPG = (
    "ia_marl.py --eval-episodes 5 --batch-size 1024 --update-every 100 --hidden-size 64 "
    "--no-standardise --diversity-weight 0 --weight-decay 0 --total-timesteps"
)
LOSSY = "--p-missing 0.2 --pretrain-episodes 0"
PPO = "--num-envs 64 --update-epochs 3 --num-minibatches 8 --hidden-size 64"
NAVIGATION = f"informarl.py --eval-episodes 5 {PPO} --total-timesteps"
GRAPH = "--graph-width 32 --max-neighbours 5"
PAPER = "informarl.py --eval-episodes 5 --recipe paper --total-timesteps"  # the paper has pinned it
OFF_POLICY = "baselines_offpolicy.py --eval-episodes 5 --hidden-size 64 --update-every 100 --total-timesteps 16000"
AS_JAXMARL = "--features paper --num-obstacles 0 --batch-size 32 --update-every 208 --total-timesteps 48000"

# A case is a script with its flags, or a function of this file with its arguments.
CASES = {
    "maddpg": f"{MADDPG} 100000",
    "maddpg 10 seeds": f"{MADDPG} 20000 --num-seeds 10",
    "maddpg 100 seeds": f"{MADDPG} 4000 --num-seeds 100",
    "maddpg 10 seeds, two cores": f"{MADDPG} 20000 --num-seeds 10",
    "maddpg 10 seeds --fast-matmul": f"{MADDPG} 20000 --num-seeds 10 --fast-matmul",
    "maddpg tag": f"{MADDPG} 40000 --env-id tag",
    "maddpg tag 9 predators": f"{MADDPG} 8000 --env-id tag --num-predators 9",
    "maddpg on mpe2": f"{MADDPG} 30000 --env-id {MPE2}",
    "maddpg on mpe2, with its checks": f"{MADDPG} 30000 --env-id bench",
    "informarl": f"{NAVIGATION} 32000 {GRAPH} --lookahead edges",
    "informarl 10 agents": f"{NAVIGATION} 16000 {GRAPH} --lookahead edges --num-agents 10",
    "informarl lossy": f"{NAVIGATION} 32000 {GRAPH} --lookahead edges --p-missing 0.4",
    "informarl coverage": f"{NAVIGATION} 16000 {GRAPH} --env-id coverage",
    "informarl paper": f"{PAPER} 6400",
    "rmappo": f"{NAVIGATION} 16000 --information global --gru --lookahead edges",
    "play 100 agents": "play 100 30 3.16 100",
    "play 1000 agents": "play 1000 300 10 10",
    "arithmetic limit": "limit",
    "default run alone, two cores": "default_run 1",
    "default run beside another, two cores": "default_run 2",
}
for imputer in "gain", "interpolate", "residual":
    CASES[f"imputer {imputer}"] = f"{MADDPG} 100000 {LOSSY} --imputer {imputer}"
for algo in "gpg", "emp":
    CASES[algo] = f"baselines_onpolicy.py --eval-episodes 5 --total-timesteps 16000 --lookahead edges --algo {algo}"
for algo, batch_size in ("rmaddpg", 16), ("rmatd3", 16), ("rvdn", 16), ("rqmix", 16), ("dgn_atoc", 8):
    CASES[algo] = f"{OFF_POLICY} --lookahead edges --algo {algo} --batch-size {batch_size}"
for algo in "rvdn", "rqmix":
    CASES[f"{algo} as JaxMARL"] = f"{OFF_POLICY} --algo {algo} {AS_JAXMARL}"
for scenario in "tag", "target", "coverage":
    for batch in BATCHES:
        CASES[f"simulator {scenario} {batch}"] = f"simulator {scenario} {batch}"
for module in MPE2, "mpe2.simple_spread_v4":
    CASES[f"bridge {module}"] = f"bridge {module}"
for scenario in "tag", "target", "mpe2", "mpe2_losing_records":
    CASES[f"pettingzoo {scenario}"] = f"pettingzoo {scenario}"

# The cases that a CUDA graph can hold. Matching agents to slots, and crowds, wait for the CPU.
CAPTURABLE = "maddpg|imputer|informarl($| 10 | lossy| paper)"

# (numerator, denominator). A ratio is printed if both were run; other libraries get these names through --peer.
RATIOS = [
    ("maddpg", "agilerl speaker_listener"),
    ("maddpg on mpe2, with its checks", "agilerl speaker_listener"),
    ("maddpg", "benchmarl speaker_listener"),
    ("maddpg tag", "benchmarl tag"),
    ("informarl paper", "official informarl"),
    ("rvdn as JaxMARL", "jaxmarl vdn"),
    ("rqmix as JaxMARL", "jaxmarl qmix"),
    ("maddpg", "arithmetic limit"),
    ("maddpg 10 seeds", "arithmetic limit"),
    ("informarl lossy", "informarl"),
    ("play 1000 agents", "play 100 agents"),
    ("pettingzoo mpe2_losing_records", "pettingzoo mpe2"),
    ("default run beside another, two cores", "default run alone, two cores"),
]
for case in CASES:
    if case.startswith("imputer"):
        RATIOS.append((case, "maddpg"))
    for option in " --fast-matmul", ", two cores":
        if case.endswith(option):
            RATIOS.append((case, case.removesuffix(option)))


@dataclass
class Args:
    """Time each case, then print ratios."""

    only: str = ""
    """run the cases whose name matches this regular expression"""
    peer: tuple[str, ...] = ()
    """NAME=COMMAND pairs; the command's output must end with steps_per_s=NUMBER"""
    repeat: str = ""
    """time the cases and peers that match this three times, minutes apart, and keep the median"""
    cuda: bool = False
    """train on the GPU, with CUDA graphs where they apply"""


# The cases that are no script. Each takes its arguments as text, and returns steps per second.


def rate(work: Callable[[], object], units: float, seconds: float = 2.0) -> float:
    """Units per second, if each call of `work` does `units` of them."""
    work()  # the first call is slower
    calls = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        work()
        calls += 1
    return calls * units / (time.perf_counter() - start)


def simulator(name: str, batch: str) -> float:
    """Random actions, with resets and observations."""
    B = int(batch)
    if name not in envs.TASKS:
        team, play_episode = ia_marl.make_env(ia_marl.Args(env_id=name), B)
        shape = len(team.names), max(team.action_sizes), B

        def random_policy(obs: torch.Tensor) -> torch.Tensor:
            return 2 * torch.rand(shape) - 1

        return rate(lambda: play_episode(random_policy), B * envs.EPISODE_LENGTH)
    world = envs.Navigation(B, name)

    def episode() -> None:
        world.reset()
        for actions in torch.randint(5, (envs.EPISODE_LENGTH, 3, B)):  # five actions, three agents
            envs.local_observation(world.step(actions)[0], name)

    return rate(episode, B * envs.EPISODE_LENGTH)


def pettingzoo(name: str) -> float:
    """One environment, through PettingZoo's interface."""
    import zoo

    env = zoo.parallel_env(name) if name in SCENARIOS else zoo.find(MPE2)()
    if name.endswith("losing_records"):
        env = zoo.LoseRecords(env, 0.2)
    actions = {agent: env.action_space(agent).sample() for agent in env.possible_agents}

    def episode() -> None:
        env.reset()
        for _ in range(envs.EPISODE_LENGTH):
            env.step(actions)

    return rate(episode, envs.EPISODE_LENGTH)


def parallel_env() -> object:
    """For --env-id bench: mpe2 as other libraries meet it. Under one more wrapper, our bridge leaves its checks on."""
    from pettingzoo.utils import BaseParallelWrapper

    import zoo

    return BaseParallelWrapper(zoo.find(MPE2)())


def bridge(module: str) -> float:
    """An outside environment through our bridge, with fixed actions. It also prints what the bridge adds to its time."""
    import zoo

    B = ia_marl.Args.num_envs
    world = zoo.Bridge(module, {}, B)
    actions = torch.zeros(len(world.names), max(world.action_sizes), B)
    world.play(lambda _: actions)  # this makes the copies
    seconds_inside = 0.0

    def timed(method: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **named: object) -> object:
            nonlocal seconds_inside
            start = time.perf_counter()
            result = method(*args, **named)
            seconds_inside += time.perf_counter() - start
            return result

        return call

    for env in world.pool.copies:
        env.step = timed(env.step)
        env.reset = timed(env.reset)
    start = time.perf_counter()
    steps_per_second = rate(lambda: world.play(lambda _: actions), B * envs.EPISODE_LENGTH)
    added = (time.perf_counter() - start) / seconds_inside - 1
    print(f"The bridge adds {added:.0%} to the time in step() and reset() of {module}.", file=sys.stderr)
    return steps_per_second


def play(agents: str, obstacles: str, arena: str, episodes: str) -> float:
    """Scoring a briefly trained InforMARL policy. This rate counts each agent's steps."""
    import informarl
    import play

    with tempfile.TemporaryDirectory() as folder:
        informarl.train(informarl.Args(run_dir=folder, total_timesteps=16000, eval_episodes=5))
        args = play.Args(folder, int(agents), int(obstacles), arena_size=float(arena), episodes=int(episodes))
        return rate(lambda: play.score(args), int(agents) * int(episodes) * envs.EPISODE_LENGTH)


def limit() -> float:
    """The rate of the case `maddpg` if its updates' matrix products, at this core's best speed, were the only work."""
    args = ia_marl.Args(total_timesteps=2000, batch_size=1024)
    with FlopCounterMode(display=False) as counter:
        ia_marl.Learner(args, ia_marl.make_env(args, 1)[0]).learn()
    flops_per_update = counter.get_total_flops()

    # The product of a hidden layer: 2 agents, 64 x 64 weights, 1024 samples, and two operations for each term.
    weights = torch.randn(2, 64, 64)
    x = torch.randn(2, 64, 1024)
    out = torch.empty_like(x)
    flops_per_second = rate(lambda: torch.bmm(weights, x, out=out), 2 * 64 * 64 * 1024 * 2)
    print(f"An update is {flops_per_update / 1e6:.0f} MFLOP, at {flops_per_second / 1e9:.0f} GFLOP/s.", file=sys.stderr)
    return 100 * flops_per_second / flops_per_update  # there is an update every 100 steps


def default_run(copies: str) -> float:
    """The README's first command, from start to exit, with the threads that it chooses. The rate is that of one copy."""
    os.environ.pop("OMP_NUM_THREADS", None)
    command = [sys.executable, str(HERE.resolve() / "ia_marl.py"), "--p-missing", "0.2", "--no-cuda"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        processes = [subprocess.Popen([*command, "--run-dir", str(k)], cwd=folder) for k in range(int(copies))]
        if any([process.wait() for process in processes]):
            sys.exit(1)
        seconds = time.perf_counter() - start
        settings = json.loads(Path(folder, "0", "args.json").read_text())
    return settings["total_timesteps"] / seconds


# Timing the cases


class Timing(NamedTuple):
    steps_per_second: float
    row: str  # of the table


def command_of(name: str, run_dir: str, cuda: bool) -> list[str]:
    program, *words = CASES[name].split()
    if not program.endswith(".py"):
        return [sys.executable, __file__, "inside", program, *words]
    command = [sys.executable, str(HERE / program), *words, "--run-dir", run_dir]
    if not cuda:
        command.append("--no-cuda")
    elif re.match(CAPTURABLE, name):
        command.append("--cuda-graphs")
    return command


def measure(name: str, command: list[str], summary_file: Path) -> Timing:
    """A training script leaves its rate in `summary_file`. Any other command prints it."""
    num_cores = 2 if name.endswith("two cores") else 1
    cores = sorted(os.sched_getaffinity(0))[-num_cores:]
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *command]
    environment = os.environ | {"OMP_NUM_THREADS": str(len(cores))}
    start = time.perf_counter()
    with subprocess.Popen(pinned, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        printed = re.findall(r"steps_per_s=([\d.e+]+)", process.stdout.read())
        _, status, usage = os.wait4(process.pid, 0)  # unlike process.wait(), this tells the peak memory
    seconds = time.perf_counter() - start

    if status != 0 or not (summary_file.exists() or printed):
        sys.exit(f"Error: '{name}' failed, or did not print steps_per_s=NUMBER. Run it alone: {shlex.join(command)}")
    if summary_file.exists():
        summary = json.loads(summary_file.read_text())
        steps_per_second = summary["steps_per_second"]
        start_up = f"{seconds - summary['seconds']:.1f}"
    else:
        steps_per_second = float(printed[-1])
        start_up = ""
    row = f"| {name} | {steps_per_second:,.0f} | {start_up} | {usage.ru_maxrss / 1024:.0f} |"
    print(row, file=sys.stderr)
    return Timing(steps_per_second, row)


def main(args: Args) -> None:
    if not all("=" in peer for peer in args.peer):
        sys.exit('Error: a --peer is NAME=COMMAND, such as "agilerl tag=python driver.py --task tag".')
    peers = dict(peer.split("=", 1) for peer in args.peer)
    names = [name for name in CASES if re.search(args.only, name)] + list(peers)
    thrice = [name for name in names if args.repeat and re.search(args.repeat, name)]
    once = [name for name in names if name not in thrice]

    timings: dict[str, list[Timing]] = {name: [] for name in names}
    for name in thrice + once + thrice + thrice:
        with tempfile.TemporaryDirectory() as folder:
            command = shlex.split(peers[name]) if name in peers else command_of(name, folder, args.cuda)
            timings[name].append(measure(name, command, Path(folder, "summary.json")))

    rates = {}
    print("| Case | Steps/s | Start-up and exit, s | Peak MB |\n|---|---:|---:|---:|")
    for name, timed in timings.items():
        median = sorted(timed)[len(timed) // 2]
        rates[name] = median.steps_per_second
        print(median.row)
    print("\n| Speed of | Over | Ratio |\n|---|---|---:|")
    for ours, other in RATIOS:
        if ours in rates and other in rates:
            print(f"| {ours} | {other} | {rates[ours] / rates[other]:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["inside"]:  # a case that is no script, in the process that `measure` started for it
        function = globals()[sys.argv[2]]
        print(f"steps_per_s={function(*sys.argv[3:])}")
    else:
        main(tyro.cli(Args))
