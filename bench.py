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
from typing import Any

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import envs
import ia_marl

IA, NAV = "ia_marl.py --eval-episodes 5 --total-timesteps", "informarl.py --eval-episodes 5 --total-timesteps"
ON, OFF = (f"baselines_{kind}policy.py --eval-episodes 5 --total-timesteps 16000" for kind in ("on", "off"))
LOSSY = "--p-missing 0.2 --pretrain-episodes 0 --imputer"
MPE2 = "--env-id mpe2.simple_speaker_listener_v4"
SCENARIOS = ("speaker_listener", "tag", *envs.TASKS)
CASES = {
    "maddpg": f"{IA} 100000",
    "maddpg 10 seeds": f"{IA} 40000 --num-seeds 10",
    "maddpg 100 seeds": f"{IA} 8000 --num-seeds 100",
    "maddpg, two cores": f"{IA} 100000",
    "maddpg 10 seeds, two cores": f"{IA} 40000 --num-seeds 10",
    "maddpg --fast-matmul": f"{IA} 100000 --fast-matmul",
    "maddpg 10 seeds --fast-matmul": f"{IA} 40000 --num-seeds 10 --fast-matmul",
    "maddpg 3 pairs": f"{IA} 20000 --num-pairs 3",
    "maddpg tag": f"{IA} 40000 --env-id tag",
    "maddpg tag 9 predators": f"{IA} 8000 --env-id tag --num-predators 9",
    "maddpg on mpe2": f"{IA} 30000 {MPE2}",
    **{f"imputer {name}": f"{IA} 100000 {LOSSY} {name}" for name in "gain random token mean interpolate residual".split()},
    "imputer residual, every 100": f"{IA} 100000 {LOSSY} residual --update-every 100",
    "imputer residual, every 100, tag": f"{IA} 40000 {LOSSY} residual --update-every 100 --env-id tag",
    "informarl": f"{NAV} 32000",
    "informarl, two cores": f"{NAV} 32000",
    "informarl 10 agents": f"{NAV} 16000 --num-agents 10",
    "informarl 100 agents": f"{NAV} 2000 --num-agents 100 --num-obstacles 30 --arena-size 3.2 --num-envs 8",
    **{f"informarl {task}": f"{NAV} 16000 --env-id {task}" for task in envs.TASKS[1:]},
    "informarl lossy": f"{NAV} 32000 --p-missing 0.4",
    "informarl lossy, residual": f"{NAV} 32000 --p-missing 0.4 --imputer residual",
    "informarl paper": f"{NAV} 6400 --recipe paper",
    "informarl paper 7 agents": f"{NAV} 3200 --recipe paper --num-agents 7",
    "rmappo": f"{NAV} 16000 --information global --gru",
    **{algo: f"{ON} --algo {algo}" for algo in ("gpg", "emp")},
    **{algo: f"{OFF} --algo {algo}" for algo in ("rmaddpg", "rmatd3", "rvdn", "rqmix", "dgn_atoc")},
    **{f"{algo}, JaxMARL's ratio": f"{OFF} --algo {algo} --batch-size 32 --update-every 208" for algo in ("rvdn", "rqmix")},
    "play 2 agents": "play 2 3 1 5000",  # agents, obstacles, arena, episodes; their rate counts each agent's steps
    "play 100 agents": "play 100 30 3.16 200",
    "play 1000 agents": "play 1000 300 10 20",
    **{f"simulator {name} {batch}": f"simulator {name} {batch}" for name in SCENARIOS for batch in (4, 128, 4096)},
    "arithmetic limit": "limit",
    "arithmetic limit, two cores": "limit",
    **{f"pettingzoo {name}": f"pettingzoo {name}" for name in ("tag", "target", "mpe2", "mpe2_losing_records")},
}
CAPTURABLE = "informarl($|,| 10 | lossy| paper)"  # matching and crowds wait for the CPU, so no CUDA graph can hold them
# (numerator, denominator). A ratio is printed if both were run; peers get these names through --peer.
RATIOS = [
    *[(ours, "agilerl speaker_listener") for ours in ("maddpg", "maddpg 10 seeds", "maddpg on mpe2")],
    ("maddpg", "benchmarl speaker_listener"),
    *[("maddpg tag", f"{peer} tag") for peer in ("agilerl", "benchmarl")],
    *[(name, "agilerl speaker_listener") for name in CASES if name.startswith("informarl paper") or "JaxMARL" in name],
    *[(name, "arithmetic limit") for name in ("maddpg", "maddpg 10 seeds", "maddpg 100 seeds")],
    *[(name, "maddpg tag" if name.endswith("tag") else "maddpg") for name in CASES if name.startswith("imputer")],
    *[(name, name.removesuffix(" --fast-matmul")) for name in CASES if name.endswith("--fast-matmul")],
    *[(name, name.removesuffix(", two cores")) for name in CASES if name.endswith("two cores")],
    *[(name, "informarl") for name in CASES if name.startswith("informarl lossy")],
    ("play 1000 agents", "play 100 agents"),
    ("pettingzoo mpe2_losing_records", "pettingzoo mpe2"),
    *[(f"simulator tag {n}", f"{peer} tag {n}") for peer in ("vmas", "jaxmarl") for n in (4, 128, 4096)],
    *[(f"simulator {task} {n}", f"vmas spread {n}") for task in ("target", "coverage") for n in (4, 128, 4096)],
]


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


def rate(work: Callable[[], Any], units: float, seconds: float = 2.0) -> float:
    work()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        work()
        calls += 1
    return calls * units / elapsed


def simulator(name: str, batch: str) -> float:
    """Random actions, with resets and observations."""
    B = int(batch)
    if name not in envs.TASKS:
        env, _ = ia_marl.make_env(ia_marl.Args(env_id=name), B)
        shape = len(env.names), max(env.action_sizes), B
        return rate(lambda: envs.play(env, lambda _: 2 * torch.rand(shape) - 1), B * envs.EPISODE_LENGTH)
    world = envs.Navigation(B, name)

    def episode() -> None:
        world.reset()
        for actions in torch.randint(5, (envs.EPISODE_LENGTH, 3, B)):
            envs.local_observation(world.step(actions)[0], name)

    return rate(episode, B * envs.EPISODE_LENGTH)


def pettingzoo(name: str) -> float:
    import zoo

    env = zoo.parallel_env(name) if name in SCENARIOS else zoo.find(MPE2.split()[1])()
    env = zoo.LoseRecords(env, 0.2) if name.endswith("losing_records") else env
    actions = {agent: env.action_space(agent).sample() for agent in env.possible_agents}
    return rate(lambda: [env.reset(), *(env.step(actions) for _ in range(25))], 25)


def play(agents: str, obstacles: str, arena: str, episodes: str) -> float:
    import informarl
    import play

    with tempfile.TemporaryDirectory() as folder:
        informarl.train(informarl.Args(run_dir=folder, total_timesteps=16000, eval_episodes=5))
        args = play.Args(folder, int(agents), int(obstacles), arena_size=float(arena), episodes=int(episodes))
        return rate(lambda: play.score(args), int(agents) * int(episodes) * envs.EPISODE_LENGTH)


def limit() -> float:
    """The steps per second of speaker-listener if its updates' matrix products, at this core's best rate, were all."""
    args = ia_marl.Args(total_timesteps=2000)
    with FlopCounterMode(display=False) as counter:
        ia_marl.Learner(args, ia_marl.make_env(args, 1)[0]).learn()
    weights, x, out = torch.randn(2, 64, 64), torch.randn(2, 64, 1024), torch.empty(2, 64, 1024)
    flops = rate(lambda: torch.bmm(weights, x, out=out), 2 * 2 * 64 * 64 * 1024)
    print(f"An update is {counter.get_total_flops() / 1e6:.0f} MFLOP, at {flops / 1e9:.0f} GFLOP/s.", file=sys.stderr)
    return 100 * flops / counter.get_total_flops()


def measure(name: str, command: list[str], summary: Path) -> tuple[float, str]:
    """The rate, and the case's row of the table."""
    cores = sorted(os.sched_getaffinity(0))[-2 if name.endswith("two cores") else -1 :]
    environment, start = os.environ | {"OMP_NUM_THREADS": str(len(cores))}, time.perf_counter()
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *command]
    with subprocess.Popen(pinned, env=environment, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    printed = re.findall(r"steps_per_s=([\d.e+]+)", output)
    if status or not (summary.exists() or printed):
        sys.exit(f"Error: '{name}' failed, or did not print steps_per_s=NUMBER. Run it alone: {shlex.join(command)}")
    result = json.loads(summary.read_text()) if summary.exists() else {"steps_per_second": float(printed[-1])}
    start_up = f"{time.perf_counter() - start - result['seconds']:.1f}" if "seconds" in result else ""
    row = f"| {name} | {result['steps_per_second']:,.0f} | {start_up} | {usage.ru_maxrss / 1024:.0f} |"
    print(row, file=sys.stderr)
    return result["steps_per_second"], row


def main(args: Args) -> None:
    if not all("=" in peer for peer in args.peer):
        sys.exit('Error: a --peer is NAME=COMMAND, such as "agilerl tag=python driver.py --task tag".')
    peers = dict(peer.split("=", 1) for peer in args.peer)
    names = [name for name in CASES if re.search(args.only, name)] + list(peers)
    again = [name for name in names if args.repeat and re.search(args.repeat, name)]
    timings: dict[str, list[tuple[float, str]]] = {name: [] for name in names}
    for name in again + [name for name in names if name not in again] + again + again:
        with tempfile.TemporaryDirectory() as folder:
            if name in peers:
                command = shlex.split(peers[name])
            elif (words := CASES[name].split())[0].endswith(".py"):
                device = ["--cuda-graphs"] * (words[0] == "ia_marl.py" or bool(re.match(CAPTURABLE, name)))
                command = [sys.executable, str(Path(__file__).with_name(words[0])), *words[1:], "--run-dir", folder]
                command += device if args.cuda else ["--no-cuda"]
            else:
                command = [sys.executable, __file__, "inside", *words]
            timings[name].append(measure(name, command, Path(folder, "summary.json")))
    rates = {name: sorted(timed)[len(timed) // 2][0] for name, timed in timings.items()}
    print("| Case | Steps/s | Start-up and exit, s | Peak MB |\n|---|---:|---:|---:|")
    print("\n".join(sorted(timed)[len(timed) // 2][1] for timed in timings.values()))
    print("\n| Speed of | Over | Ratio |\n|---|---|---:|")
    for ours, other in RATIOS:
        if ours in rates and other in rates:
            print(f"| {ours} | {other} | {rates[ours] / rates[other]:.2f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["inside"]:  # a case that is no command of its own, in the process that `measure` started
        print(f"steps_per_s={globals()[sys.argv[2]](*sys.argv[3:])}")
    else:
        main(tyro.cli(Args))
