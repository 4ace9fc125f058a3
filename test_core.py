"""The mathematics of the simulator, the stacked networks, GAIN and masked MADDPG. Expected values come by another route."""

import copy
import itertools
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mpe2 import simple_speaker_listener_v4, simple_tag_v4
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import envs
import gain
import ia_marl
import runlog
import stacked

DATA = Path(__file__).parent.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the reference data is not at ../shared/data")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
TINY = dict(num_envs=5, total_timesteps=500, learning_starts=50, batch_size=16, hidden_size=8, eval_episodes=5)


def world(points) -> torch.Tensor:
    """A list of [x, y] as the (N, 2, 1) positions of a single world."""
    return torch.tensor(np.array(points), dtype=torch.get_default_dtype()).reshape(-1, 2, 1)


def near(ours, theirs, tolerance=1e-5):
    assert_close(ours.double(), torch.tensor(np.array(theirs)).double(), atol=tolerance, rtol=0)


def same_state(a: dict, b: dict) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture
def float64():
    """Contacts are stiff and magnify rounding, so a replay in float32 would need a tolerance that hides mistakes."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


# Speaker-listener and tag


def mpe2_force(force) -> np.ndarray:
    x, y = force.tolist()
    return np.array([0, max(-x, 0), max(x, 0), max(-y, 0), max(y, 0)], np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_speaker_listener_replays_mpe2(seed, float64):
    theirs, ours = simple_speaker_listener_v4.parallel_env(continuous_actions=True), envs.SpeakerListener(1, 1, True)
    seen, _ = theirs.reset(seed=seed)
    (speaker, listener), landmarks = theirs.unwrapped.world.agents, theirs.unwrapped.world.landmarks
    target = torch.tensor([[landmarks.index(speaker.goal_b)]])
    obs = ours.place(world([listener.state.p_pos]), world([x.state.p_pos for x in landmarks]), target)
    for _ in range(25):
        for i, name in enumerate(ours.names):
            near(obs[i, : ours.obs_sizes[i], 0], seen[name])
        message, force = torch.rand(3).float(), (2 * torch.rand(3) - 1).float()
        seen, paid, *_ = theirs.step({"speaker_0": message.numpy(), "listener_0": mpe2_force(force[:2])})
        obs, reward = ours.step(torch.stack([message, force]).double()[..., None])
        near(reward[:, 0], [paid[name] for name in ours.names])
    assert not theirs.agents


@pytest.mark.parametrize("predators", [1, 3, 5])
def test_tag_replays_mpe2_contacts_included(predators, float64):
    ours, events = envs.Tag(1, predators, position_first=True), set()
    theirs = simple_tag_v4.parallel_env(num_adversaries=predators, continuous_actions=True)
    for seed in range(6):
        seen, _ = theirs.reset(seed=seed)
        bodies = theirs.unwrapped.world
        obs = ours.place(*(world([x.state.p_pos for x in group]) for group in (bodies.agents, bodies.landmarks)))
        for _ in range(25):
            for i, name in enumerate(theirs.possible_agents):
                near(obs[i, : ours.obs_sizes[i], 0], seen[name])
                assert not obs[i, ours.obs_sizes[i] :].any()
            aim = ours.pos[-1] - ours.pos  # predators give chase; the prey rams a landmark or leaves the square
            aim[-1] = ours.landmarks[0] - ours.pos[-1] if seed % 2 else ours.pos[-1]
            forces = (5 * aim + torch.randn_like(aim)).clamp(-1, 1).float().double()
            seen, paid, *_ = theirs.step({name: mpe2_force(f[:, 0]) for name, f in zip(theirs.agents, forces, strict=True)})
            obs, reward = ours.step(forces)
            near(reward[:, 0], [paid[name] for name in theirs.possible_agents])
            happened = {
                "catch": reward[0] > 0,
                "landmark": (ours.distance < ours.reach)[:, :2].any(),
                "fine": ours.pos[-1].abs().max() > 1,
                "top speed": ours.vel[0].norm() > 0.9999,
            }
            events |= {name for name, holds in happened.items() if holds}
    assert events == {"catch", "landmark", "fine", "top speed"}


def test_by_default_an_action_moves_the_agent_on_the_same_step():
    """The original MPE: v = 0.1 * 5 and p = 0.1 v; then v = 0.75 * 0.5 + 0.5. Each of the pair earns -d^2, not -2 d^2."""
    env, push = envs.SpeakerListener(1), torch.tensor([[0.0, 0, 0], [1, 0, 0]])[..., None]
    env.place(world([[0, 0]]), world([[1, 0], [0, 1], [0, -1]]), torch.tensor([[0]]))
    near(env.step(push)[1][:, 0], [-(0.95**2)] * 2)
    near(env.step(push)[1][:, 0], [-((0.95 - 0.0875) ** 2)] * 2)


def test_each_pair_has_its_own_goal_message_and_reward():
    env = envs.SpeakerListener(50, num_pairs=3)
    first, actions = env.reset(), 2 * torch.rand(6, 5, 50) - 1
    obs, reward = env.step(actions)
    assert env.landmarks.shape == (5, 2, 50) and not first[3:, -5:].any()
    for pair, b in itertools.product(range(3), range(50)):
        target, listener = obs[pair, :, b].argmax(), obs[3 + pair, :, b]
        near(obs[pair, :, b], [0.65 if k == target else 0.15 * (k < 5) for k in range(17)])
        assert torch.equal(listener[-5:], actions[pair, :, b])
        assert_close(listener[:2], 0.5 * actions[3 + pair, :2, b])
        assert_close(reward[[pair, 3 + pair], b], -listener[2:12].view(5, 2)[target].square().sum().expand(2))
    assert len({tuple(targets) for targets in obs[:3].argmax(1).T.tolist()}) > 25


def test_an_episode_pairs_each_observation_with_the_action_and_reward_that_follow_it():
    episodes = envs.play(envs.SpeakerListener(4), lambda obs: obs[:, 2:5].sin())
    assert_close(episodes.actions[:, :-1], episodes.obs[:, :-1, :, 2:5].sin())
    offsets, target = episodes.obs[:, 1:, 1, 2:8].unflatten(2, (3, 2)), episodes.obs[:, 0, 0].argmax(1)
    assert_close(episodes.rewards[:, :-1, 1], -offsets[torch.arange(4), :, target].square().sum(2))
    assert episodes.live.all() and episodes.acted[:, :25].all() and not episodes.acted[:, 25].any()


# Navigation


@needs_data
@pytest.mark.parametrize("episode", range(3))
def test_target_replays_the_official_environment(episode, float64):
    record = json.loads((DATA / "target-reference.json").read_text())["episodes"][episode]
    N, start, official = record["num_agents"], record["initial"], record["metrics"]
    env = envs.Navigation(1, "target", N, record["num_obstacles"])
    scene = env.place(world(start["agents"]), world(start["goals"]), world(start["obstacles"]))
    near(envs.local_observation(scene, "target")[..., 0], start["local_obs"], 1e-6)
    for step in record["steps"]:
        scene, reward = env.step(torch.tensor(step["actions"])[:, None])
        near(scene.pos[..., 0], step["positions"], 1e-6)
        near(scene.vel[..., 0], step["velocities"], 1e-6)
        near(reward[:, 0], step["rewards"], 1e-6)
        near(envs.local_observation(scene, "target")[..., 0], step["local_obs"], 1e-6)
    ours = {name: value.item() for name, value in env.metrics().items()}
    assert ours["return"] * N == pytest.approx(official["reward"], abs=1e-5)
    assert ours["completion_time"] == pytest.approx(official["T"])
    assert ours["collisions_per_agent"] * N == pytest.approx(official["collisions"])
    assert ours["success_rate"] == official["success"]


def gaps(a, b=None):
    """(B, N, V) distances. Among one set of points, a point's distance to itself is left out."""
    distance = (a[:, None] - (a if b is None else b)).norm(dim=2).movedim(2, 0)
    return distance + 9 * torch.eye(len(a)) if b is None else distance


@pytest.mark.parametrize("task", envs.TASKS)
@pytest.mark.parametrize("obstacles, random", [(0, False), (0, True), (1, False), (3, False), (10, False), (10, True)])
def test_navigation_starts_with_nothing_touching(task, obstacles, random):
    env = envs.Navigation(200, task, 7, obstacles, random)
    pos, vel, landmarks, discs = env.reset()
    present = discs.abs().amax(1) <= 0.8
    assert pos.abs().max() <= 1 and not vel.any() and not env.touches.any()
    assert set(present.sum(0).tolist()) == (set(range(obstacles + 1)) if random else {obstacles})
    assert (discs.abs().amax(1)[~present] > 100).all()
    for points in pos, env.goal:  # the slack is for Formation, whose ring is kept clear at 60 points
        assert gaps(points).min() >= 0.1 and (gaps(points, discs) >= (0.095 if task == "formation" else 0.1)).all()
    if task == "formation":
        assert_close(gaps(env.goal, landmarks), torch.full((200, 7, 1), 0.5))
        assert_close(gaps(env.goal).amin(2), torch.full((200, 7), math.sin(math.pi / 7)))
    elif task == "line":
        assert landmarks.abs().max() < 1
        assert_close(gaps(env.goal, landmarks[:1])[..., 0].sort().values, torch.linspace(0, 1.25, 7).expand(200, 7))
    else:
        assert landmarks.abs().max() <= 0.8


def laid_out(task, agents):
    """Three agents and no obstacle. The places of every task include (0.5, 0), for an agent at bearing 0."""
    landmarks = {"formation": [[0, 0]], "line": [[-0.5, 0], [0.5, 0]]}.get(task, [[0.5, 0], [0, 0], [-0.5, 0]])
    env = envs.Navigation(1, task, 3, 0)
    env.place(world(agents), world(landmarks), world([]))
    return env


@pytest.mark.parametrize("task", envs.TASKS)
def test_agents_far_apart_pay_only_their_distance_by_the_best_assignment(task):
    env = laid_out(task, [[0.9, 0], [-0.9, 0.8], [0.1, -0.9]])
    places = [[-0.25, 0.75**0.5 / 2], [-0.25, -(0.75**0.5) / 2]] if task == "formation" else [[0, 0], [-0.5, 0]]
    cost = gaps(env.scene.pos, world([[0.5, 0], *places]))[0]
    orders = [(0, 1, 2)] if task == "target" else itertools.permutations(range(3))
    best = min((cost[[0, 1, 2], list(order)] for order in orders), key=sum)
    for _ in range(25):
        assert_close(env.step(torch.zeros(3, 1, dtype=torch.long))[1][:, 0], -best)
    assert env.metrics()["collisions_per_agent"] == 0 and env.metrics()["completion_time"] == 1


@pytest.mark.parametrize("task", envs.TASKS)
@pytest.mark.parametrize("together", [True, False])
def test_sharing_one_place_is_no_success(task, together):
    """All three on one spot, or each in its turn. They are put there directly, since contacts would part them."""
    env = laid_out(task, [[0.5, 0]] * 3)
    for t in range(25):
        pos = [[0.5, 0] if together or i == t % 3 else [2, 1 + i] for i in range(3)]
        env.scene, env.push = env.scene._replace(pos=world(pos)), torch.zeros(3, 2, 1)
        _, reward = env.step(torch.zeros(3, 1, dtype=torch.long))
        assert reward.isfinite().all()
    metrics = env.metrics()
    assert metrics["success_rate"] == metrics["settled_rate"] == 0 and metrics["arrival_rate"] > 0
    assert metrics["collisions_per_agent"] == 50 * together


@pytest.mark.parametrize("step, success", [(24, 1), (25, 0)])
def test_a_first_touch_on_the_last_step_is_too_late(step, success):
    env = envs.Navigation(1, "target", 1, 0)
    env.place(world([[0, 0]]), world([[0.09, 0]]), world([]))
    for t in range(1, 26):
        env.step(torch.tensor([[int(t == step)]]))
    metrics = env.metrics()
    assert (metrics["success_rate"], metrics["settled_rate"]) == (success, 1)
    assert metrics["completion_time"].item() == pytest.approx(step / 25)


@pytest.mark.parametrize("task", envs.TASKS)
def test_every_task_can_be_solved(task):
    env = envs.Navigation(40, task, 3, 0)
    env.reset()
    for _ in range(25):
        env.step(env.script())
    assert env.metrics()["success_rate"].mean() > 0.9


@pytest.mark.parametrize(
    "task, agents, obstacles", [("target", 200, 3), ("coverage", 3, 200), ("formation", 40, 0), ("line", 20, 0)]
)
def test_an_overfull_arena_is_refused_with_a_size_that_works(task, agents, obstacles):
    with pytest.raises(ValueError, match="--arena-size") as refusal:
        envs.Navigation(2, task, agents, obstacles)
    env = envs.Navigation(2, task, agents, obstacles, arena_size=float(str(refusal.value).split()[-3]))
    assert gaps(env.reset().pos).min() >= 0.1 and gaps(env.goal).min() >= 0.0999


def test_the_kd_tree_agrees_with_all_pairs(monkeypatch, float64):
    def episode():
        torch.manual_seed(1)
        env = envs.Navigation(2, "coverage", 70, 10, arena_size=1.2)
        env.reset()
        steps = [env.step(torch.randint(5, (70, 2))) for _ in range(8)]
        scene = steps[-1][0]
        return steps, env.collisions, envs.local_observation(scene, "coverage"), envs.nearest(scene.pos, scene.pos, 5, True)

    assert envs.around(torch.rand(1, 2, 1), torch.rand(70, 2, 1))[0].shape[1] < 70
    by_tree = episode()
    monkeypatch.setattr(envs, "CANDIDATES", 1000)
    assert_close(by_tree, episode())
    assert by_tree[1].sum() > 10


# The link


def all_act(episodes, agents):
    return (torch.arange(26) < 25)[:, None].expand(episodes, 26, agents)


@pytest.mark.parametrize("burst", [None, 1, 4])
def test_the_link_loses_each_agent_s_share_in_bursts_of_the_mean_length(burst):
    rates = torch.tensor([0.0, 0.1, 0.4])
    lost = ~envs.Link(rates.tolist(), burst).arrivals(all_act(20_000, 3))
    assert torch.equal(lost[:, 25], lost[:, 24])  # the final observation travels in the last record
    assert_close(lost.float().mean(0), rates.expand(26, 3), atol=0.015, rtol=0)  # on every step, the first included
    ends = (lost[:, :24] & ~lost[:, 1:25]).sum((0, 1)) / lost[:, :24].sum((0, 1))
    assert_close(1 / ends[1:], 1 / (1 - rates[1:]) if burst is None else torch.full((2,), float(burst)), atol=0, rtol=0.02)
    assert lost[..., 1:].all(2).float().mean() == pytest.approx(0.04, abs=0.003)  # agents lose independently


def test_an_agent_that_has_left_loses_nothing():
    acted = all_act(500, 2).clone()
    acted[:, 10:, 1] = False
    arrived = envs.Link([0.5, 0.5]).arrivals(acted)
    assert torch.equal(arrived[:, 10, 1], arrived[:, 9, 1]) and arrived[:, 11:, 1].all()


@pytest.mark.parametrize("rates, burst", [([1.0], None), ([-0.1], None), ([math.nan], None), ([0.2], 0.5), ([0.8], 2)])
def test_an_impossible_link_is_refused(rates, burst):
    with pytest.raises(ValueError, match="--burst-length" if burst else "--p-missing"):
        envs.Link(rates, burst)


def test_usable_steps_match_eqs_15_and_17_by_hand():
    """Two episodes of four steps. Episode 2 starts with a loss, which must not cost episode 1 its last step."""
    m = torch.tensor([[[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]], [[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]]).bool().mT
    acted = (torch.arange(5) < 4)[:, None].expand(2, 5, 2)
    for part, rule, expected in [
        ("record", "masked", [[[1, 0, 0, 1, 0], [1, 1, 0, 0, 0]], [[0, 1, 1, 1, 0], [1, 1, 1, 1, 0]]]),
        ("record", "drop", [[[1, 0, 0, 0, 0]] * 2, [[0, 1, 1, 1, 0]] * 2]),
        ("record", "all", [[[1, 1, 1, 1, 0]] * 2] * 2),
        ("action", "masked", [[[1, 1, 0, 1, 0], [1, 1, 1, 0, 0]], [[0, 1, 1, 1, 0], [1, 1, 1, 1, 0]]]),
    ]:
        assert envs.Link([0.2, 0.2], part=part).usable(m, acted, rule).mT.int().tolist() == expected


@pytest.mark.parametrize("part", ["record", "observation", "action", "reward"])
@pytest.mark.parametrize("rule", ["masked", "drop", "all"])
def test_the_predicted_usable_share_is_the_measured_one_in_bursts_too(part, rule):
    link, acted = envs.Link([0.1, 0.3], 3, part), all_act(5000, 2)
    measured = link.usable(link.arrivals(acted), acted, rule)[:, :24].double().mean((0, 1))
    assert_close(link.usable_share(rule), measured, atol=0.01, rtol=0)


def test_records_unpack_to_what_was_packed_and_hold_no_padding():
    records = envs.Records([1, 3], [2, 1])
    obs, actions = torch.tensor([[1.0, 0, 0], [2, 3, 4]]), torch.tensor([[5.0, 6], [7, 0]])
    table = records.pack(obs, actions, torch.tensor([8.0, 9]))
    assert table.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9] and records.owner.tolist() == [0, 1, 1, 1, 0, 0, 1, 0, 1]
    assert_close(records.unpack(table), (obs, actions, torch.tensor([8.0, 9])))


# Stacked networks


def plain(net: stacked.MLP, row: int) -> nn.Sequential:
    """One row of a stack, copied into ordinary layers."""
    layers = []
    for weight, bias in zip(net.constants[::2], net.constants[1::2], strict=True):
        layers += [nn.Linear(weight.shape[2], weight.shape[1]), nn.ReLU()]
        layers[-2].load_state_dict({"weight": weight[row], "bias": bias[row, :, 0]})
    return nn.Sequential(*layers[:-1])


def flat(module: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def test_fast_matmul_rounds_outputs_and_gradients_a_little():
    net, x, results = stacked.MLP(3, [6, 32, 2]), torch.randn(3, 6, 50), []
    for precision in "highest", "medium":
        torch.set_float32_matmul_precision(precision)
        out = net(x)
        results.append(torch.cat([out.flatten(), torch.autograd.grad(out.square().sum(), net.params)[2].flatten()]))
    assert out.dtype == torch.float32 and 0 < (results[0] - results[1]).norm() < 0.02 * results[0].norm()


@pytest.mark.parametrize("clip, decay", [(None, 0), (0.5, 0.3)])
def test_a_stacked_step_is_torch_adam_on_each_network_alone(clip, decay, float64):
    """The rows' losses differ a millionfold, so a shared clip or mean would show. Each sits out steps of its own."""
    net = stacked.MLP(3, [4, 8, 8, 2])
    adam, twins = stacked.Adam(net, 0.01, clip, decay), [plain(net, row) for row in range(3)]
    optimisers = [torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=decay) for twin in twins]
    scale = torch.tensor([1e-3, 1, 1e3])
    for step in range(12):
        x, y, active = torch.randn(3, 4, 16), torch.randn(3, 2, 16), torch.tensor([1.0, step % 2, step > 4])
        adam.step(scale * (net(x) - y).square().mean((1, 2)), active)
        for row in active.nonzero().flatten():
            optimisers[row].zero_grad()
            (scale[row] * F.mse_loss(twins[row](x[row].T), y[row].T)).backward()
            nn.utils.clip_grad_norm_(twins[row].parameters(), clip or math.inf)
            optimisers[row].step()
    assert_close(net.flat, torch.stack([flat(twin) for twin in twins]))


@pytest.mark.parametrize("steps, with_memory", [(1, True), (6, True), (6, False)])
def test_our_gru_has_the_outputs_and_gradients_of_torch_s(steps, with_memory, float64):
    gru, x = stacked.GRU(5, 4), torch.randn(steps, 3, 5, requires_grad=True)
    inputs = [x, torch.randn(1, 3, 4, requires_grad=True)] if with_memory else [x]
    weights = torch.randn(steps, 3, 4)

    def answers(forward):
        states, last = forward(gru, *inputs)
        loss = (weights * states).sum() + last.square().sum()
        return states, last, torch.autograd.grad(loss, [*inputs, *gru.parameters()])

    assert_close(answers(stacked.GRU.forward), answers(nn.GRU.forward))


def test_a_hot_loop_has_no_default_device_and_gives_it_back():
    torch.set_default_device("meta")  # it stands in for a GPU
    with pytest.raises(KeyError), envs.without_default_device():
        assert not torch.overrides.has_torch_function((torch.zeros(1),))  # no hook is left
        raise KeyError
    assert torch.zeros(1).is_meta

    torch.set_default_device(None)
    with torch.device("meta"), envs.without_default_device():
        pass
    assert torch.zeros(1).is_cpu  # a caller's own `with` does not become the default


def test_padding_does_not_shrink_a_small_agent_s_initial_weights():
    weights = stacked.MLP(2, [100, 500, 1], envs.padding_mask([4, 100])).constants[0]
    assert weights.abs().amax((1, 2)).tolist() == pytest.approx([4**-0.5, 100**-0.5], rel=0.01)
    assert not weights[0, :, 4:].any()


def test_running_moments_skip_holes_and_keep_rows_apart():
    x = torch.randn(2, 300, 3) * torch.tensor([1.0, 50])[:, None, None] + 7
    x[torch.rand_like(x) < 0.3] = torch.nan
    moments = stacked.Moments(2, 3)
    for part in x.split(70, 1):
        moments.learn(part)
    near(torch.cat(moments(), 1), np.stack([f(x.double().numpy(), 1) for f in (np.nanmean, np.nanstd)], 1), 1e-4)


# GAIN

GROUPS = torch.tensor([0, 0, 0, 1, 1])


def holey(seeds=2, episodes=10, p=0.3):
    """Two agents' records, far outside [0, 1]."""
    x = 40 + 10 * torch.rand(seeds, episodes, 6, 5)
    return x.masked_fill((torch.rand(seeds, episodes, 6, 2) < p)[..., GROUPS], torch.nan), torch.ones_like(x, dtype=torch.bool)


def test_a_window_never_crosses_an_episode_s_edge():
    x = torch.tensor([[1.0, 2, 3], [4, 5, 6]])[None, :, :, None]
    assert gain.windows(x, 1)[0].T.tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 0], [0, 4, 5], [4, 5, 6], [5, 6, 0]]


def test_gain_scales_by_what_arrived_and_changes_only_holes():
    (x, exists), imputer = holey(), gain.GAIN(2, GROUPS)
    x[1] *= -100
    x[:, :, -1], exists[:, :, -1] = 1e6, False
    imputer.learn(x, exists)
    low, width = imputer.ranges()
    near(low[:, 0, 0], np.nanmin(x[:, :, :-1].numpy(), (1, 2)))
    near((low + width)[:, 0, 0], np.nanmax(x[:, :, :-1].numpy(), (1, 2)), 1e-3)
    data, filled = imputer.prepare(x, exists)[0], imputer.fill(x, exists)
    assert data.min() == 0 and 0.999 < data.max() <= 1
    assert torch.equal(filled[~x.isnan()], x[~x.isnan()]) and ((low < filled) & (filled < low + width))[x.isnan()].all()
    assert imputer.generator.flat.isfinite().all() and imputer.discriminator.flat.isfinite().all()


def test_gain_fills_a_hole_from_the_middle_of_its_window():
    (x, exists), imputer = holey(), gain.GAIN(2, GROUPS)
    imputer.calibrate(x, exists)
    imputer.generator.constants[-2].zero_()
    imputer.generator.constants[-1][:] = torch.tensor([-9.0] * 5 + [0] * 5 + [9] * 5)[:, None]
    low, width = imputer.ranges()
    assert_close(imputer.fill(x, exists), x.where(~x.isnan(), low + width / 2))


def test_gain_has_the_paper_s_settings_and_trains_on_each_five_episodes():
    imputer = gain.GAIN(2, GROUPS)
    imputer.learn(*holey(episodes=20))
    assert (imputer.alpha, imputer.hint_probability, imputer.generator_adam.learning_rate) == (100, 0.5, 1e-3)
    assert [w.shape[1:] for w in imputer.generator.constants[::2]] == [(128, 30), (128, 128), (15, 128)]
    assert (imputer.generator_adam.count == 4).all() and (imputer.discriminator_adam.count == 4).all()


@pytest.mark.parametrize("rate", [0.5, 0.9])
def test_hints_are_per_record_truthful_and_given_at_their_rate(rate):
    (x, exists), imputer, shown = holey(episodes=500), gain.GAIN(2, GROUPS, hint_probability=rate, hidden=4), []
    imputer.discriminator.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    batch = imputer.prepare(x, exists)
    _, arrived, judged = imputer.discriminate(batch, batch.data, frozen=True)
    hint, lost = shown[0][:, 15:], gain.windows(x[..., [0, 3]].isnan().float(), 1)
    assert hint.shape == (2, 6, 3000) and hint.unique().tolist() == [0, 0.5, 1]  # 2 agents, 3 steps
    assert (hint != 0.5).float().mean() == pytest.approx(rate, abs=0.01)
    assert torch.equal(arrived, 1 - lost) and torch.equal(hint[hint != 0.5], arrived[hint != 0.5])
    assert torch.equal(judged, (hint == 0.5) * gain.windows(torch.ones(2, 500, 6, 2), 1))


def test_adversarial_losses_are_eqs_11_and_12_and_ignore_hinted_records():
    logits = torch.randn(2, 6, 9, requires_grad=True)
    m, judged = (torch.rand(2, 2, 6, 9) < 0.5).float()
    m_hat = logits.sigmoid()
    for loss_of, terms, counted in [
        (gain.discriminator_loss, m * m_hat.log() + (1 - m) * (1 - m_hat).log(), judged == 1),
        (gain.generator_loss, (1 - m) * m_hat.log(), (judged == 1) & (m == 0)),
    ]:
        loss = loss_of(logits, m, judged)
        assert_close(loss, torch.stack([-terms[s][judged[s] == 1].sum() / 9 for s in range(2)]))
        assert torch.equal(torch.autograd.grad(loss.sum(), logits)[0] != 0, counted)


def test_the_discriminator_s_verdict_reaches_the_generator():
    imputer = gain.GAIN(2, GROUPS, alpha=0)
    before = imputer.generator.flat.clone()
    imputer.learn(*holey())
    assert (imputer.generator.flat != before).any(1).all()


def test_a_hidden_record_is_kept_from_the_generator_and_still_scored():
    (x, exists), imputer = holey(episodes=300), gain.GAIN(2, GROUPS, hiding=0.25)
    imputer.calibrate(x, exists)
    batch = imputer.prepare(x, exists)
    shown = imputer.hide(batch)
    hidden = batch.mask - shown.mask
    assert hidden.min() == 0 and (hidden.sum() / batch.mask.sum()).item() == pytest.approx(0.25, abs=0.01)
    assert torch.equal(hidden[:, 0], hidden[:, 2]) and not torch.equal(hidden[:, 0], hidden[:, 3])  # whole records
    assert not (shown.data * hidden).any() and torch.equal(shown.holes, batch.holes + hidden)


def test_with_hiding_gain_learns_to_infer_and_without_it_only_to_copy():
    """The second agent holds the first one's number. G trains with no hole at all, so only hiding can teach it that."""
    errors = {}
    for hiding in 0, gain.HIDING:
        imputer = gain.GAIN(1, torch.arange(2), window=0, hidden=16, adversarial=False, hiding=hiding, refresh=1)
        truth = torch.rand(1, 1000, 32, 1).expand(-1, -1, -1, 2)
        exists = torch.ones_like(truth, dtype=torch.bool)
        imputer.learn(truth, exists)
        filled = imputer.fill(truth * torch.tensor([1, torch.nan]), exists)
        errors[hiding] = (filled - truth)[..., 1].square().mean().sqrt()
    assert errors[gain.HIDING] < 0.1 < errors[0]  # the column's mean has 0.29


# Replay and the wall


def make_learner(**flags):
    args = ia_marl.Args(**TINY | flags)
    env, play = ia_marl.make_env(args, args.num_seeds * args.num_envs)
    return ia_marl.Learner(args, env), play


def receive(learner, episodes):
    _, received = learner.transmit(episodes)
    learner.train_imputer(received)
    learner.store(received, learner.impute(received))


def train(folder, recipe="tuned", **flags):
    """The summary of a tiny run, and all that it learnt and stored."""
    summary = ia_marl.train(ia_marl.RECIPES[recipe](run_dir=str(folder), **TINY | flags))
    return summary, runlog.load_checkpoint(folder)["state"]["learner"]


@pytest.mark.parametrize("capacity", [12, 29, 500])
def test_replay_samples_each_agent_s_own_steps_evenly_as_the_ring_wraps(capacity):
    """Each row holds its serial number. Python lists say which rows should still be there, and whose they are."""
    replay, history = ia_marl.Replay(2, capacity, 2, 1, 1), [[], []]
    for turn in range(10):
        serial = 1 + 24 * turn + torch.arange(24.0).view(12, 2)  # (rows, seeds)
        length = torch.randint(2, 7, (2, 2)).repeat_interleave(6, 0)  # two episodes of at most six rows
        t = (torch.arange(12) % 6)[:, None]
        usable = (t < length - 1)[..., None] & (torch.rand(12, 2, 2) < torch.tensor([0.9, 0.3]))
        replay.add(serial[..., None] + torch.arange(8) / 8, t < length, usable)
        batch = replay.sample(3000)
        for s in range(2):
            history[s] += [(serial[k, s].item(), usable[k, s]) for k in range(12) if t[k] < length[k, s]]
            for i in range(2):
                expected = [number for number, whose in history[s][-capacity:] if whose[i]]
                assert replay.head[s, i] - replay.tail[s, i] == len(expected)
                if expected:
                    drawn, counts = batch.obs[s, i, 0, 0].unique(return_counts=True)
                    assert drawn.tolist() == expected
                    assert ((counts - 3000 / len(expected)).abs() < 5 * (3000 / len(expected)) ** 0.5).all()
                    offsets = [
                        [(of_agent - batch.obs[s, i, 0, 0]).unique().item() for of_agent in x[s, i, :, 0]] for x in batch
                    ]
                    assert offsets == [[0, 1 / 8], [2 / 8, 3 / 8], [4 / 8, 5 / 8], [2, 17 / 8], [22 / 8, 23 / 8]]


@pytest.mark.parametrize("rule", ["masked", "drop", "all"])
def test_data_counts_follow_eqs_16_and_17(rule):
    """24 steps of an episode need two records, and the last needs one."""
    flags = dict(env_id="tag", p_missing_per_agent=(0.0, 0.1, 0.2, 0.3), num_envs=1000, total_timesteps=25_000)
    learner, play = make_learner(imputer="token", update_rule=rule, **flags)
    receive(learner, play(learner.agents.act))
    kept = {"masked": torch.tensor([1, 0.9, 0.8, 0.7]), "drop": torch.full((4,), 0.9 * 0.8 * 0.7), "all": torch.ones(4)}[rule]
    assert_close(learner.share.float(), kept**2)
    assert_close(learner.replay.head[0] / 25_000, (24 * kept**2 + kept) / 25, atol=0.012, rtol=0)


@pytest.mark.parametrize("rule", ["masked", "drop"])
def test_a_learner_never_trains_on_an_imputed_value_of_its_own(rule):
    learner, play = make_learner(p_missing=0.3, imputer="token", update_rule=rule, num_seeds=2)
    episodes = play(learner.agents.act)
    receive(learner, episodes._replace(**{name: 1 + torch.rand_like(x) for name, x in zip(episodes._fields[:3], episodes)}))  # noqa: B905
    for x in learner.replay.sample(500)[:4]:
        made_up = x[:, :, :, :1] < 1  # the token, or the zero that stands for a dropped record
        assert not ia_marl.own(made_up).any() and made_up.any() == (rule == "masked")


@pytest.mark.parametrize("part, columns", [("record", 19 + 2), ("observation", 14), ("action", 5), ("reward", 2)])
def test_only_the_named_part_is_lost(part, columns):
    learner, play = make_learner(p_missing=0.5, lose=part)
    truth, (table, _, arrived, _, _) = learner.transmit(play(learner.agents.act))
    assert table.isnan().flatten(0, 2).any(0).sum() == columns
    assert (table[0, :, :25].isnan().sum(2) == columns)[~arrived[:, :25].any(2)].all()
    assert torch.equal(table[0][arrived.all(2)], truth[0][arrived.all(2)])


def tamper(monkeypatch, change):
    """Pass every rollout through change(episodes, arrived) just before the link, which then loses the same records."""
    transmit = ia_marl.Learner.transmit

    def tampered(self, episodes):
        with torch.random.fork_rng([]):
            arrived = self.link.arrivals(episodes.acted)
        change(episodes, arrived)  # in place, so that a reader who goes round the wall sees it too
        return transmit(self, episodes)

    monkeypatch.setattr(ia_marl.Learner, "transmit", tampered)


@pytest.mark.parametrize(
    "flags",
    [{"imputer": name} for name in ("gain", "random", "token", "mean", "interpolate", "residual")]
    + [{"update_rule": "all"}, {"update_rule": "drop"}, {"critic": "local"}, {"env_id": "tag", "burst_length": 3}]
    + [{"lose": part} for part in ("observation", "action", "reward")]
    + [{"recipe": "paper", "standardise": False}],
    ids=str,
)
def test_changing_a_lost_value_changes_no_weight(flags, tmp_path, short_episodes, monkeypatch):
    def falsify(episodes, arrived):
        for name, x in zip(("observation", "action", "reward"), episodes[:3], strict=True):
            if flags.get("lose", name) == name:
                x[~arrived if name == "observation" else ~arrived & episodes.acted] = 1e6

    flags = flags | {"p_missing": 0.2, "pretrain_episodes": 10, "num_envs": 10, "total_timesteps": 200}
    honest, learnt = train(tmp_path / "honest", **flags)
    tamper(monkeypatch, falsify)
    falsified, learnt_anyway = train(tmp_path / "falsified", **flags)
    assert same_state(learnt, learnt_anyway) and all(learnt[name].isfinite().all() for name in learnt if "flat" in name)
    if "imputation_rmse" in honest["eval"]:  # the one reader of the truth
        assert falsified["eval"]["imputation_rmse"][0] > 1e5 > honest["eval"]["imputation_rmse"][0]


def test_nothing_crosses_from_one_seed_to_another(tmp_path, monkeypatch):
    def rescale_seed_0(episodes, _):
        for x in episodes[:3]:
            x[: TINY["num_envs"]] *= 100

    flags = dict(num_seeds=2, p_missing=0.2, pretrain_episodes=5)
    summary, before = train(tmp_path / "a", **flags)
    tamper(monkeypatch, rescale_seed_0)
    other_summary, after = train(tmp_path / "b", **flags)
    for name in (name for name in before if name.endswith("flat")):
        assert [torch.equal(*pair) for pair in zip(before[name].chunk(2), after[name].chunk(2), strict=True)] == [False, True]
    assert all(summary["eval"][name][1] == values[1] for name, values in other_summary["eval"].items())


def test_imputation_error_is_the_rmse_over_lost_cells():
    learner, play = make_learner(p_missing=0.3, imputer="token", num_seeds=2)
    episodes = play(learner.agents.act)
    truth, (table, exists, arrived, _, _) = learner.transmit(episodes)
    errors = learner.records.errors(truth, table, learner.imputer.fill(table, exists))
    assert_close(errors["imputation_rmse"][1], (truth[1][table[1].isnan()] + 1).square().mean().sqrt())
    assert_close(
        errors["imputation_rmse_reward"][1], (episodes.rewards[5:, :25][~arrived[5:, :25]] + 1).square().mean().sqrt()
    )


def test_replay_holds_each_observation_once_and_only_what_the_run_can_fill(tmp_path):
    _, state = train(tmp_path, env_id="tag")
    assert state["replay.written"] == 20 * 26 <= len(state["replay.rows"]) - 1 <= 25 * 26
    assert state["replay.rows"].shape[2] == 4 * (16 + 2 + 2)


def test_a_seed_that_has_spent_its_budget_takes_in_no_more():
    learner, play = make_learner(num_seeds=2)
    learner.steps[0] = 500
    receive(learner, play(learner.agents.act))
    assert learner.steps.tolist() == [500, 125] and learner.replay.written.tolist() == [0, 130]
    assert learner.replay.head.tolist() == [[0, 0], [125, 125]]


# MADDPG


def random_batch(agents, size=12):
    S, (N, O), A = agents.args.num_seeds, agents.obs_used.shape, agents.action_used.shape[1]
    obs, next_obs = torch.randn(2, S, N, N, O, size) * agents.obs_used[..., None]
    actions = torch.randn(S, N, N, A, size).tanh() * agents.action_used[..., None]
    return ia_marl.Batch(obs, actions, torch.randn(S, N, N, 1, size), next_obs, torch.ones(S, N, N, 1, size))


@pytest.mark.parametrize("critic", ["central", "local"])
def test_an_update_is_maddpg_written_with_plain_modules(critic, float64):
    """Two seeds of three unequal agents, one at a time. Some sit out, and their targets must then stand still."""
    args, sizes = (
        ia_marl.Args(num_seeds=2, hidden_size=8, critic=critic, tau=0.1, logit_penalty=0.1, diversity_weight=0.5),
        [3, 1, 2],
    )
    agents, names = ia_marl.Agents(args, [2, 5, 3], sizes, [False] * 3), ("actor", "critic", "target_actor", "target_critic")
    nets = {name: [plain(getattr(agents, name), row) for row in range(6)] for name in names}
    rates = {"actor": dict(lr=args.actor_learning_rate, weight_decay=0)}
    rates["critic"] = dict(lr=args.learning_rate, weight_decay=args.weight_decay)
    adams = {name: [torch.optim.AdamW(net.parameters(), **rates[name]) for net in nets[name]] for name in rates}

    def q(net, i, obs, actions):
        seen = range(3) if critic == "central" else [i]
        return net(torch.cat([obs[j] for j in seen] + [actions[j] for j in seen], 1))[:, 0]

    def descend(name, row, loss):
        adams[name][row].zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(nets[name][row].parameters(), args.max_grad_norm)
        adams[name][row].step()

    def squash(logits, j):
        return F.pad(logits[:, : sizes[j]].tanh(), (0, 3 - sizes[j]))

    for step in range(5):
        batch, active = random_batch(agents), (torch.arange(6) != step).double()
        losses, target_actors = ia_marl.update(agents, batch, active), copy.deepcopy(nets["target_actor"])
        for row in active.nonzero().flatten().tolist():
            s, i = divmod(row, 3)
            obs, actions, rewards, next_obs, _ = (list(x[s, i].mT) for x in batch)
            next_actions = [squash(target_actors[3 * s + j](next_obs[j]), j) for j in range(3)]
            y = rewards[i][:, 0] + args.gamma * q(nets["target_critic"][row], i, next_obs, next_actions).detach()
            descend("critic", row, eq_13 := F.mse_loss(q(nets["critic"][row], i, obs, actions), y))
            logits = nets["actor"][row](obs[i])
            actions[i] = squash(logits, i)
            eq_14 = 0.1 * logits[:, : sizes[i]].square().mean() - q(nets["critic"][row], i, obs, actions).mean()
            covariance = torch.cov(actions[i][:, : sizes[i]].T, correction=0)
            eq_14 = eq_14 + 0.5 * (covariance - torch.eye(sizes[i])).square().sum()
            descend("actor", row, eq_14)
            assert_close(losses[:, row], torch.stack([eq_13, eq_14]).detach())
            for name in names[:2]:
                target = nets["target_" + name][row]
                nn.utils.vector_to_parameters(0.9 * flat(target) + 0.1 * flat(nets[name][row]), target.parameters())
    for name in names:
        assert_close(getattr(agents, name).flat, torch.stack([flat(net) for net in nets[name]]))


def test_an_actor_s_loss_moves_that_actor_alone():
    agents = make_learner(num_seeds=2)[0].agents
    loss = ia_marl.actor_loss(agents, random_batch(agents))
    for row in range(4):
        actor, critic = torch.autograd.grad(
            loss[row], [agents.actor.params[0], agents.critic.params[0]], None, True, allow_unused=True
        )
        assert critic is None and actor.flatten(1).any(1).tolist() == [k == row for k in range(4)]


@pytest.mark.parametrize("terminal", [False, True])
def test_the_last_step_bootstraps_from_its_own_final_observation_unless_terminal(terminal):
    """Q is 0, Q' is the speaker's first number, and only the last steps are usable. So the loss is y^2."""
    learner, play = make_learner(gamma=0.5, learning_starts=0, standardise=False)
    episodes, critic = play(learner.agents.act), learner.agents.target_critic
    episodes.obs[:], episodes.rewards[:] = 1000, 1000
    episodes.obs[:, 25], episodes.rewards[:, 24], episodes.live[:, 25] = 8, torch.tensor([1.0, 2]), not terminal
    learner.link.usable = lambda arrived, acted, rule: acted & (torch.arange(26) == 24)[:, None]
    receive(learner, episodes)
    learner.agents.critic.flat.zero_()
    critic.flat.zero_()
    for weight in critic.constants[::2]:
        weight[:, 0, 0] = 1
    expected = [1, 4] if terminal else [(1 + 0.5 * 8) ** 2, (2 + 0.5 * 8) ** 2]
    assert ia_marl.critic_loss(learner.agents, learner.replay.sample(64)).tolist() == expected


def test_an_agent_acts_on_its_own_observation_with_its_own_seed_s_actor():
    learner, _ = make_learner(num_seeds=2, exploration_noise=0.1, actor_weight_scale=1)
    agents, obs = learner.agents, torch.randn(2, 11, 2 * 3000)
    actions = agents.act(obs)
    for s, i in itertools.product(range(2), range(2)):
        worlds = slice(3000 * s, 3000 * (s + 1))
        expected = plain(agents.actor, 2 * s + i)(obs[i, :, worlds].T).tanh() * agents.action_used[i]
        assert_close(actions[i, :, worlds].T, expected)
    noise = (agents.act(obs, explore=True) - actions).std(2)
    assert_close(noise, 0.1 * agents.action_used, atol=0.005, rtol=0)


@pytest.mark.parametrize("deploy_target", [False, True])
def test_the_actor_explores_and_its_target_may_be_deployed(deploy_target):
    agents, obs = make_learner(deploy_target=deploy_target, exploration_noise=0)[0].agents, torch.randn(2, 11, 9)
    agents.target_actor.flat.zero_()
    assert agents.act(obs, explore=True).any() and agents.act(obs).any() != deploy_target


def test_observations_are_standardised_by_those_that_arrived():
    learner, play = make_learner(p_missing=0.4, imputer="token", num_envs=50)
    _, received = learner.transmit(play(learner.agents.act))
    learner.store(received, learner.impute(received))
    heard = received.table[0, ..., 3:14].flatten(0, 1).numpy()  # the listener's columns
    obs = torch.randn(1, 2, 11, 4) / 10
    expected = (obs[0, 1].T.numpy() - np.nanmean(heard, 0)) / np.nanstd(heard, 0)
    near(learner.agents.standardise(obs)[0, 1].T, expected.clip(-10, 10), 1e-3)


def test_the_paper_s_recipe_has_every_setting_that_the_paper_states():
    args = ia_marl.PaperArgs()
    stated = dict(learning_rate=0.01, actor_learning_rate=0.01, tau=0.01, hidden_size=64, buffer_size=10**6, window=1)
    stated |= dict(learning_starts=1024, update_every=None, batch_size=1024, gamma=0.95, update_rule="masked")
    ours_alone = dict(gain_hiding=0, diversity_weight=0, weight_decay=0)
    assert {name: getattr(args, name) for name in stated | ours_alone} == stated | ours_alone


def test_the_default_length_grows_with_loss_and_team_but_not_with_the_update_rule():
    def length(**flags):
        return make_learner(total_timesteps=None, buffer_size=1, **flags)[0].total_steps

    assert length() == 200_000 < length(p_missing=0.2) < 500_000 < length(p_missing=0.8, imputer="token")
    assert length(num_pairs=3) >= 600_000 and length(p_missing=0.2) == length(p_missing=0.2, update_rule="drop")


@pytest.mark.parametrize(
    "flags, share, period",
    [({}, 1, 100), ({"p_missing": 0.3}, 0.7**2, 100 / 0.7**2), ({"p_missing": 0.3, "update_rule": "all"}, 1, 100)]
    + [({"p_missing": 0.3, "update_rule": "drop"}, 0.7**4, 100 / 0.7**4), ({"update_every": 333}, 1, 333)],
    ids=str,
)
def test_updates_keep_the_paper_s_schedule_whatever_the_rollout_s_length(flags, share, period, tmp_path):
    _, state = train(tmp_path, "paper", imputer="token", total_timesteps=2000, learning_starts=130, **flags)
    expected = sum(130 / share + k * period <= 2000 for k in range(100))
    assert (state["agents.critic_adam.count"] == expected).all() and (state["agents.actor_adam.count"] == expected).all()


def test_each_agent_updates_at_its_own_rate(tmp_path):
    _, state = train(tmp_path, "paper", imputer="token", total_timesteps=2000, p_missing_per_agent=(0.0, 0.5))
    assert state["agents.critic_adam.count"].flatten().tolist() == [1 + 1950 // 100, 1 + 1800 // 400]


def test_after_pretraining_only_the_imputer_is_kept(tmp_path, monkeypatch):
    states, restart = [], ia_marl.Learner.restart

    def watched(self):
        states.append(copy.deepcopy(self.state_dict()))
        restart(self)
        states.append(copy.deepcopy(self.state_dict()))

    monkeypatch.setattr(ia_marl.Learner, "restart", watched)
    _, final = train(tmp_path, p_missing=0.2, pretrain_episodes=10)
    before, after = states
    for name in before.keys() - {"pretrain_left", "pretrain_steps"}:
        assert before[name].any() or name == "replay.tail", name
        if name.startswith("imputer."):
            assert torch.equal(after[name], before[name])
        elif name.endswith("flat"):
            assert (after[name] != before[name])[after[name] != 0].all() and after[name].any()
            assert torch.equal(after[name], after[name.replace("target_", "")])
        else:
            assert not after[name].any(), name
    assert (final["pretrain_steps"], final["steps"]) == (250, 500)
    assert final["imputer.generator_adam.count"] == (10 + 20) / 5  # GAIN goes on learning


@pytest.mark.parametrize("flags", [{}, {"p_missing": 0.2, "update_rule": "drop"}], ids=str)
def test_with_nothing_to_impute_nothing_is_pretrained(flags, tmp_path):
    summary, state = train(tmp_path, pretrain_episodes=100, **flags)
    assert state["pretrain_steps"] == 0 and not any("imput" in name for name in [*state, *summary["eval"]])


def test_the_same_seed_gives_the_same_numbers_however_often_it_is_evaluated(tmp_path):
    flags = dict(p_missing=0.2, pretrain_episodes=5, num_seeds=2)
    (first, state), (second, again) = train(tmp_path / "a", **flags), train(tmp_path / "b", eval_every=125, **flags)
    assert first["eval"] == second["eval"] and same_state(state, again)
    assert len({*first["eval"]["return"], *train(tmp_path / "c", seed=2, **flags)[0]["eval"]["return"]}) == 4


# Scores


def test_tag_s_scores_match_a_hand_sum_with_seed_k_against_seed_k():
    args, env = ia_marl.Args(env_id="tag", num_seeds=2, hidden_size=8, pool=False), envs.Tag(40)
    ours, hunters, hunted = (ia_marl.Agents(args, env.obs_sizes, env.action_sizes, env.discrete) for _ in range(3))

    def totals(predators, prey):
        by_seed = []
        for s in range(2):
            actors = [plain((prey if i == 3 else predators).actor, 4 * s + i) for i in range(4)]
            torch.manual_seed(7)  # both seeds meet the same layouts
            obs, total = env.reset(), 0
            for _ in range(25):
                obs, reward = env.step(torch.stack([actors[i](obs[i].T).tanh().T for i in range(4)]).detach())
                total += reward
            by_seed.append(total.mean(1))
        return torch.stack(by_seed, 1)

    for opponents, predator, prey in [
        ([], totals(ours, ours)[0], totals(ours, ours)[3]),
        ([hunters], totals(ours, hunters)[0], totals(hunters, ours)[3]),
        ([hunters, hunted], totals(ours, hunted)[0], totals(hunters, ours)[3]),
    ]:
        scores, _ = ia_marl.evaluate(ours, opponents, 40, seed=7)
        expected = {"predator_return": predator, "prey_return": prey, "return": (3 * predator + prey) / 4}
        assert_close({name: scores[name] for name in expected}, expected, atol=1e-3, rtol=0)
        assert predator.any()
    hunted.target_actor.flat[3] = torch.nan  # seed 0's prey has diverged, so nobody can be scored against it
    assert ia_marl.evaluate(ours, [hunters, hunted], 4, seed=7)[0]["predator_return"].isnan().tolist() == [True, False]


def test_every_seed_meets_the_whole_pool_as_it_would_meet_the_runs_that_made_it(tmp_path, monkeypatch):
    from reproduce import make_pool

    env = envs.Tag(1)
    args = ia_marl.Args(env_id="tag", num_seeds=2, hidden_size=8)
    ours, hunters, hunted = (ia_marl.Agents(args, env.obs_sizes, env.action_sizes, env.discrete) for _ in range(3))
    for agents in hunters, hunted:
        agents.moments.learn(1 + 2 * torch.randn(2, 50, 4 * 16))
    monkeypatch.setattr(envs, "pool_file", lambda _: tmp_path / "pool.pt")
    torch.save([make_pool.member(hunters, hunted, k) for k in range(2)], tmp_path / "pool.pt")

    scores, _ = ia_marl.evaluate(ours, [], 200, seed=7)
    for k in range(2):
        one = ia_marl.one_seed(ours, k)
        against = [ia_marl.evaluate(one, [ia_marl.one_seed(x, j) for x in (hunters, hunted)], 200, 7)[0] for j in range(2)]
        for name in "predator_return", "prey_return":
            first, second = (row[name].item() for row in against)
            assert abs(first - second) > 0.5 or name == "predator_return"
            assert scores[name][k].item() == pytest.approx((first + second) / 2, abs=0.2)  # the pool has half precision


@pytest.mark.parametrize("size", [3, 4, 5])
def test_the_shipped_pool_has_learnt_both_sides_of_tag(size):
    pool, env = envs.load_pool(size), envs.Tag(200, size)

    def catches(predators, prey):
        torch.manual_seed(0)
        return envs.play(env, envs.sides(predators, prey)).rewards[:, :, 0].sum(1).mean()

    def random(obs):
        return 2 * torch.rand(size + 1, 2, 200) - 1

    assert len(pool) == 5
    for member in pool:
        assert catches(member, random) > 5 * catches(random, random)
        assert catches(member, member) < catches(member, random)


def test_a_policy_scores_the_same_in_any_place_among_any_number_of_seeds():
    env = envs.SpeakerListener(1)
    three, one = (ia_marl.Agents(ia_marl.Args(num_seeds=S), env.obs_sizes, env.action_sizes, env.discrete) for S in (3, 1))
    three.target_actor.flat[4:] = one.target_actor.flat
    scores, yardsticks = ia_marl.evaluate(three, [], 30, envs.TEST_SEED)
    alone, _ = ia_marl.evaluate(one, [], 30, envs.TEST_SEED)
    assert scores["return"][2] == alone["return"][0] != scores["return"][0]
    assert all(len(set(values.tolist())) == 1 for values in yardsticks.values())


def test_random_actions_do_not_shift_the_layouts_of_later_rounds(monkeypatch):
    starts = []
    place = envs.SpeakerListener.place
    monkeypatch.setattr(envs.SpeakerListener, "place", lambda *layout: starts.append(layout[1]) or place(*layout))
    ia_marl.evaluate(make_learner()[0].agents, [], 1001, seed=0)  # two rounds for the policy, then two for random actions
    assert torch.equal(starts[1], starts[3]) and not torch.equal(starts[0], starts[1])


def test_a_policy_that_a_copy_would_not_repeat_is_not_scored():
    class Hidden(ia_marl.Agents):
        offset = 0

        def act(self, obs, explore=False):
            return super().act(obs + self.offset, explore)

    env = envs.SpeakerListener(1)
    agents = Hidden(ia_marl.Args(), env.obs_sizes, env.action_sizes, env.discrete)
    agents.offset = 1
    with pytest.raises(envs.UserError, match="acts otherwise"):
        ia_marl.evaluate(agents, [], 5, 0)


def test_the_yardsticks_bracket_what_communication_is_worth():
    _, yardsticks = ia_marl.evaluate(make_learner()[0].agents, [], 4000, seed=0)
    assert yardsticks["listener_ignoring_messages"].item() == pytest.approx(-13.7, abs=0.7)
    assert yardsticks["listener_told_the_goal"].item() == pytest.approx(-4.6, abs=0.4)
    assert yardsticks["random_actions"] < -30


# CUDA graphs


class Tape(TorchDispatchMode):
    """A CUDA graph in miniature: it records kernels and replays them on the same memory, without the Python between.

    It refuses what a real capture cannot hold: reading a value on the host, a shape that depends on values, and a
    tensor made from Python data, which is a copy from the host.
    """

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name.startswith(("index_put", "_index_put")) or name == "index":
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask has a dynamic shape"
        else:
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags), op
            assert name not in ("lift_fresh", "lift_fresh_copy"), "a tensor was made from Python data"
        result = op(*args, **kwargs or {})
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.kernels.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad():
            for op, args, kwargs, result in self.kernels:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@pytest.mark.parametrize(
    "flags",
    [{"num_pairs": 2}, {"env_id": "tag", "burst_length": 2}, {"update_rule": "drop"}, {"critic": "local", "p_missing": 0.0}]
    + [{"imputer": name} for name in ("random", "interpolate", "residual")],
    ids=str,
)
def test_recorded_stages_never_wait_for_the_host_and_replay_to_the_eager_numbers(flags, tmp_path, short_episodes, monkeypatch):
    """Each stage is recorded on its second call, before the restart that ends pre-training, and replayed from then on."""
    replayed = set()

    def capture(step, enabled):
        tape, calls, results = Tape(), itertools.count(), []

        def call(*inputs):
            if (k := next(calls)) == 0:
                return step(*inputs)
            if k == 1:
                with tape:
                    results.append(step(*inputs))
            else:
                tape.replay()
                replayed.add(step.__name__)
            return results[0]

        return call

    schedule = {"pretrain_episodes": 10, "total_timesteps": 100, "learning_starts": 5, "update_every": 20}
    flags = {"p_missing": 0.2, "num_seeds": 2} | schedule | flags
    eager, state = train(tmp_path / "eager", **flags)
    monkeypatch.setattr(stacked, "capture", capture)
    taped, taped_state = train(tmp_path / "taped", **flags)
    assert same_state(state, taped_state) and eager["eval"] == taped["eval"]
    assert replayed == {"<lambda>", "transmit", "train_imputer", "impute", "store", "learn"}


@pytest.mark.parametrize("env_id", ["speaker_listener", "tag"])
def test_every_stage_runs_on_a_device_that_has_no_values(env_id):
    """On the meta device, reading a value raises, and so does a tensor that was left behind on the CPU."""
    args = ia_marl.Args(env_id=env_id, p_missing=0.2, burst_length=2, **TINY)
    learner = ia_marl.Learner(args, ia_marl.make_env(args, 5)[0])
    learner.records.is_part = {name: x.to("meta") for name, x in learner.records.is_part.items()}
    for module in (
        learner.link,
        learner.records,
        *learner.modules(),
    ):  # set-up does read values, so it is done first and then moved
        for store in vars(module), getattr(module, "_buffers", {}):
            for name, x in store.items():
                if isinstance(x, torch.Tensor):
                    store[name] = x.to("meta")
                elif name in ("params", "constants"):
                    x[:] = [part.detach().to("meta").requires_grad_(part.requires_grad) for part in x]
    with torch.device("meta"):
        _, play = ia_marl.make_env(args, 5)
        receive(learner, play(partial(learner.agents.act, explore=True)))
        learner.learn()


@needs_gpu
def test_cuda_graph_takes_one_step_and_fresh_random_numbers_on_each_call():
    count = torch.zeros((), device="cuda")
    step = stacked.capture(lambda: (count.add_(1), torch.rand(4, device="cuda"))[1], enabled=True)
    draws = []
    for _ in range(8):
        draws.append(tuple(step().tolist()))
        with torch.device("cuda"), runlog.seeded(0):  # as an evaluation does
            torch.rand(4)
    assert count == 8 and len(set(draws)) == 8


@needs_gpu
@pytest.mark.parametrize("env_id", ["speaker_listener", "tag"])
def test_cuda_graphs_learn_as_the_eager_run_does(env_id, tmp_path):
    """A replay reads the same random stream as the calls that it stands for, so only rounding may differ."""
    flags = dict(env_id=env_id, p_missing=0.2, pretrain_episodes=30, total_timesteps=1000, num_seeds=2, eval_every=250)
    (_, eager), (_, graphed) = train(tmp_path / "eager", **flags), train(tmp_path / "graphed", cuda_graphs=True, **flags)
    for name in "agents.actor.flat", "agents.critic.flat", "imputer.generator.flat":
        assert (graphed[name] - eager[name]).abs().median() < 1e-4, name  # one update moves a weight by 1e-3 or more
    assert all(torch.equal(graphed[name], eager[name]) for name in ("steps", "replay.head", "agents.actor_adam.count"))
    assert len(graphed["replay.rows"][1 : 1 + 40 * 26, 0].reshape(40, -1).unique(dim=0)) == 40  # no episode came twice


@needs_gpu
@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_checkpoints_move_between_cpu_and_cuda(first, second, tmp_path):
    flags, actions = dict(p_missing=0.2, pretrain_episodes=5, cuda_graphs=True), []
    _, state = train(tmp_path, cuda=first == "cuda", **flags)
    flags["cuda"] = second == "cuda"
    for device in first, second:
        torch.set_default_device(device)
        actions.append(ia_marl.load_agents(str(tmp_path)).act(torch.ones(2, 11, 1)).cpu())
    assert_close(*actions)
    assert same_state(state, train(tmp_path, resume=True, **flags)[1])
    assert train(tmp_path, resume=True, total_timesteps=1250, **flags)[1]["steps"] == 1250
