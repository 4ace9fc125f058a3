"""InforMARL's mathematics, what its agents may know, and play.py."""

import dataclasses
import importlib
import itertools
import json
import math
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import envs
import ia_marl
import informarl
import play
import runlog
import sensing
import stacked
from informarl import Args, CrowdArgs, PaperArgs

ROOT = Path(__file__).parents[1]
RECIPES = pytest.mark.parametrize("recipe", [Args, PaperArgs], ids=["tuned", "paper"])
TINY = {
    "num_envs": 4,
    "num_minibatches": 2,
    "update_epochs": 1,
    "total_timesteps": 200,
    "eval_episodes": 5,
    "eval_every": 1000,
}


def scene(agents, landmarks, obstacles=(), velocities=None):
    pos, marks, things = (torch.tensor(x, dtype=torch.float32).view(-1, 2, 1) for x in (agents, landmarks, obstacles))
    return envs.Scene(pos, torch.zeros_like(pos) if velocities is None else torch.tensor(velocities)[..., None], marks, things)


def drawn(args, batch):
    world = informarl.make_world(args, batch)
    world.draw()
    return world


def moving(args, batch):
    start = drawn(args, batch).start
    return start._replace(vel=torch.randn_like(start.vel))


def played_by(learner, batch):
    return informarl.rollout(drawn(learner.args, batch), learner.actor)


def random_actor(args):
    actor = informarl.Learner(args).actor
    torch.nn.init.normal_(actor.head.weight)  # a fresh head is too flat to show a difference
    actor.args = args
    return actor


def logits(actor, world):
    """(B, N, 5), numbered as the simulator numbers its actions."""
    view, moves = sensing.sense(world, actor.args)
    own_numbering = actor(view.as_one_step())[0][0]
    return torch.zeros_like(own_numbering).scatter(2, moves, own_numbering)


@pytest.mark.parametrize("form", [informarl.Attention, informarl.FoldedAttention])
def test_both_forms_of_attention_are_the_slides_equation(form):
    C, H, K, M = 4, 3, 5, 6
    layer = form(C, H)
    x_i, x_j, e, sensed = torch.randn(M, C), 3 * torch.randn(K, M, C), torch.rand(K, M, 1), torch.rand(K, M, 1) < 0.6
    sensed[:, 0] = False
    expected = []
    for i in range(M):
        total, near = layer.w1(x_i[i]), [j for j in range(K) if sensed[j, i]]
        for h in range(H):
            of = slice(h * C, (h + 1) * C)
            query = layer.w3(x_i[i])[of]
            weights = [(query @ (layer.w4(x_j[j, i]) + layer.w5(e[j, i]))[of] / math.sqrt(C)).exp() for j in near]
            for j, weight in zip(near, weights, strict=True):
                total = total + weight / sum(weights) * (layer.w2.weight[:, of] @ x_j[j, i]) / H
        expected.append(total)
    torch.testing.assert_close(layer(x_i, x_j, e, sensed), torch.stack(expected))


def test_a_neighbours_type_enters_through_its_embedding():
    args = PaperArgs()
    graph, view = random_actor(args).graph, sensing.sense(moving(args, 2), args)[0]
    seen = []
    graph.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    graph(view)
    by_lookup = graph.rest(graph.first(torch.cat([view.nodes[..., :6], graph.types(view.nodes[..., 6:].argmax(-1))], -1)))
    torch.testing.assert_close(seen[0][view.sensed.flatten(1)], by_lookup[view.sensed[..., 0]])


def test_edges_are_the_entities_within_the_radius():
    args = PaperArgs(num_agents=5, radius=0.7)
    world = moving(args, 20)
    view, entities = sensing.sense(world, args)[0], torch.cat([world.pos, world.obstacles, world.landmarks])
    for b, i in itertools.product(range(20), range(5)):
        near = {j for j in range(13) if j != i and math.dist(entities[j, :, b], entities[i, :, b]) < 0.7}
        assert set(view.sender[:, b, i][view.sensed[:, b, i]].tolist()) == near


def test_paper_features_are_the_official_ones():
    path = Path(__file__).parents[2] / "shared/data/target-reference.json"
    if not path.exists():
        pytest.skip("the recorded official episodes are not in ../shared/data")
    for episode in json.loads(path.read_text())["episodes"]:
        first, last, N, M = episode["initial"], episode["steps"][-1], episode["num_agents"], episode["num_obstacles"]
        world = scene(last["positions"], first["goals"], first["obstacles"], last["velocities"])
        view = sensing.sense(world, PaperArgs(radius=9, max_neighbours=31))[0]
        official = torch.tensor(episode["final"]["node_features_agent0"])  # agents, goals, obstacles
        expected = torch.cat([official[:N], official[2 * N : 2 * N + M], official[N : 2 * N]])[view.sender[:, 0, 0, 0]]
        torch.testing.assert_close(view.nodes[:, 0, 0, :6], expected[:, :6], atol=1e-5, rtol=0)
        assert view.nodes[:, 0, 0, 6:].argmax(1).tolist() == expected[:, 6].tolist()
        torch.testing.assert_close(view.own[0], torch.tensor(last["local_obs"]), atol=1e-5, rtol=0)


@RECIPES
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_messages_travel_one_agent_further_with_each_layer_and_never_through_things(recipe, layers):
    actor = random_actor(recipe(num_layers=layers))

    def first_agent(agents, obstacles):
        return logits(actor, scene(agents, [[0, 0.1]] + [[9, 9]] * (len(agents) - 1), obstacles))[0, 0]

    for hops in 1, 2, 3:  # a chain of agents 0.8 apart, with an obstacle that only the last one senses
        chain = [[0.8 * k, 0] for k in range(hops)]
        one, other = (first_agent(chain, [[0.8 * hops, y]]) for y in (0, 0.3))
        assert torch.equal(one, other) == (hops > layers)
    assert torch.equal(*(first_agent([[0, 0], [1.6, y]], [[0.8, 0]]) for y in (0, 0.3)))  # across an obstacle
    assert torch.equal(*(first_agent([[0, 0], [0, y]], []) for y in (1.05, 1.08)))  # across its own goal


@pytest.mark.parametrize(
    "recipe", [Args, PaperArgs, CrowdArgs, partial(Args, assignment="rule")], ids=["tuned", "paper", "crowd", "rule"]
)
@pytest.mark.parametrize("task", envs.TASKS)
def test_what_an_agent_cannot_sense_does_not_reach_it(recipe, task):
    """The reward's assignment does change here, so an observation that held it would fail."""
    args = recipe(env_id=task, num_agents=5, num_layers=1, radius=0.6)
    actor, env = random_actor(args), drawn(args, 60).env
    world, assigned = env.scene, env.assigned[0].clone()

    def displaced(points, keep=0.0):  # all that lies out of agent 0's range goes to its opposite side, and further
        offset = points - world.pos[:1]
        return torch.where(
            (envs.length(offset) > torch.as_tensor(keep).clamp(min=0.6))[:, None], world.pos[:1] - 1.1 * offset, points
        )

    nearest_goal = envs.length(world.landmarks - world.pos[:1]).amin(0)
    goals = displaced(world.landmarks, nearest_goal) if task == "coverage" else world.landmarks
    other = env.place(displaced(world.pos), goals, displaced(world.obstacles))
    out_of_range = (other.pos != world.pos).any(1, keepdim=True)
    other = other._replace(vel=torch.randn_like(other.vel) * out_of_range)
    assert task == "target" or (env.assigned[0] != assigned).any()
    torch.testing.assert_close(logits(actor, other)[:, 0], logits(actor, world)[:, 0])


@pytest.mark.parametrize("task", envs.TASKS[1:])
def test_a_learnt_assignment_reads_no_matching_and_fits_every_kind_of_network(task, monkeypatch):
    world, larger = (moving(Args(env_id=task, num_agents=n), 4) for n in (3, 9))
    actors = {
        kind: random_actor(Args(env_id=task, information=kind)) for kind in ("graph", "neighbourhood", "local", "global")
    }
    monkeypatch.delattr(envs, "match")
    for kind, actor in actors.items():
        assert logits(actor, world if kind == "global" else larger).isfinite().all()


def test_how_contested_a_place_is_by_hand():
    # Agent 1 stands on the first goal, agent 2 is on its way to the second, and the third goal is out of range.
    world = scene([[0, 0], [0.3, 0], [0, -0.9]], [[0.3, 0], [0, -0.5], [5, 5]], velocities=[[0.0, 0], [0, 0], [0, 1]])
    view, _ = sensing.sense(world, Args(env_id="coverage"))
    first, second, third = view.nodes[2:, 0, 0, -10:-5].tolist()
    assert first == pytest.approx([1, math.tanh(-0.3 / 0.15), math.tanh((math.hypot(0.3, 0.75) - 0.3) / 0.3), 1, 0.3])
    assert second == pytest.approx([1 / (1 + 2.5**2), math.tanh(-0.25 / 0.15), math.tanh(-0.25 / 0.3), 1, 0.5])
    assert third == [0] * 5


def test_progress_is_paid_towards_the_matched_place_and_not_the_nearest():
    world = informarl.make_world(Args(env_id="coverage", num_agents=2, progress_weight=40), 1)
    world.start = scene([[0, 0], [0.3, 0]], [[0.3, 0], [-0.8, 0]], [[9, 9]])
    world.reset()
    world.observe()
    towards_the_nearest = torch.tensor([[[1], [0]]])  # 0.05 to the right
    assert world.step(towards_the_nearest).flatten().tolist() == pytest.approx([-0.85 - 40 * 0.05, 5], abs=1e-4)


def test_a_claim_is_the_agents_share_of_the_best_assignment_that_it_can_see():
    args = Args(env_id="coverage", num_agents=4, radius=0.9)
    world = moving(args, 30)
    place, searching = sensing.claim(world, args, 4)
    for b, i in itertools.product(range(30), range(4)):
        me, agents, goals = world.pos[i, :, b].tolist(), world.pos[..., b].tolist(), world.landmarks[..., b].tolist()
        team = [me] + [p for p in agents if 0 < math.dist(p, me) < 0.9]
        known = [g for g in goals if math.dist(g, me) < 0.9] or [min(goals, key=lambda g: math.dist(g, me))]
        options = itertools.permutations(known + [None] * (len(team) - len(known)), len(team))
        best = min(options, key=lambda o: sum(math.dist(p, g) ** 2 for p, g in zip(team, o, strict=True) if g))
        assert bool(searching[i, b]) == (best[0] is None)
        assert best[0] is None or place[i, :, b].tolist() == best[0]
    assert searching.any()


@RECIPES
@pytest.mark.parametrize("task", envs.TASKS)
def test_reordering_entities_changes_nothing(recipe, task):
    args = recipe(env_id=task, num_agents=6)
    learner, world, order = informarl.Learner(args), moving(args, 8), torch.randperm(6)
    learner.actor = random_actor(args)
    landmarks = (
        world.landmarks[order] if task == "target" else world.landmarks.flip(0) if task == "coverage" else world.landmarks
    )
    shuffled = envs.Scene(world.pos[order], world.vel[order], landmarks, world.obstacles.flip(0))
    torch.testing.assert_close(logits(learner.actor, shuffled), logits(learner.actor, world)[:, order], atol=1e-4, rtol=1e-4)
    views = (sensing.sense(w, args)[0].as_one_step() for w in (world, shuffled))
    torch.testing.assert_close(*(learner.critic(view)[0].mean(2) for view in views), atol=1e-4, rtol=1e-4)


def test_in_a_turned_or_mirrored_world_the_tuned_policy_turns_its_move_too():
    args = Args(num_agents=4)
    actor, world, moves = random_actor(args), moving(args, 16), torch.tensor(envs.MOVES).float()
    actor.head.bias.data[0] = -100  # staying put would pass in any frame
    chosen = moves[logits(actor, world).argmax(2)]
    for x, y, swap in itertools.product((1.0, -1.0), (1.0, -1.0), (False, True)):
        matrix = torch.tensor([[0, x], [y, 0]] if swap else [[x, 0], [0, y]])
        turned = envs.Scene(*(matrix @ part for part in world))
        assert torch.equal(moves[logits(actor, turned).argmax(2)], chosen @ matrix.T)
    assert len(chosen.flatten(0, 1).unique(dim=0)) > 2


@RECIPES
@pytest.mark.parametrize("agents", [[[0, 0]], [[0, 0], [5, 5]], [[0, 0], [0, 0]]], ids=["only", "alone", "one spot"])
def test_outputs_and_gradients_stay_finite(recipe, agents):
    actor = random_actor(recipe())
    out = logits(actor, scene(agents, [[0, 0] if len(agents) == 1 else [3, 3]] * len(agents)))
    out.square().sum().backward()
    assert out.isfinite().all() and all(p.grad.isfinite().all() for p in actor.parameters())


def test_risks_foretell_which_moves_the_simulator_counts_as_collisions():
    """Agent 1 coasts, or heads for its far goal, while agent 0 tries each move from the same start."""
    B, args = 400, Args(num_agents=2, num_obstacles=0)
    env = envs.Navigation(B, num_agents=2, num_obstacles=0)
    bearing = math.tau * torch.rand(B)
    pos = torch.stack([torch.zeros(2, B), 0.16 * torch.stack([bearing.cos(), bearing.sin()])])
    goals = torch.stack([5 * torch.randn(2, B), torch.tensor([[0.0], [-9.0]]).expand(2, B)])
    start = envs.Scene(pos, torch.rand(2, 2, B) - 0.5, goals, torch.zeros(0, 2, B))
    view, moves = sensing.sense(start, args)
    risk = view.nodes[0, :, 0, 20:35].view(B, 3, 5) / sensing.CERTAIN
    for look, their_move, steps in (0, 0, 1), (1, 4, 1), (2, 4, 2):
        for action in range(5):
            env.place(pos, goals, start.obstacles)
            env.scene = start
            env.step(torch.stack([moves[:, 0, action], torch.full((B,), their_move)]))
            undisturbed = envs.length(env.scene.pos[0] - env.scene.pos[1]) > 0.11 if steps == 2 else True
            if steps == 2:
                env.step(torch.zeros(2, B, dtype=torch.long))
            clear = ((risk[:, look, action] - 0.5).abs() > 0.02) & undisturbed
            assert torch.equal((risk[:, look, action] > 0.5)[clear], (env.touches[0] > 0)[clear])
            assert 0 < env.touches[0][clear].sum() < clear.sum()


def test_the_pooled_lookahead_is_the_worst_risk_among_the_sensed_neighbours_alone():
    args = CrowdArgs(radius=0.2)
    view, _ = sensing.sense(moving(args, 50), args)
    assert torch.equal(view.own[..., -15:], view.nodes[..., 20:35].amax(0))  # an unsensed slot holds zeros
    assert view.own[..., -15:].max() > 3 and not view.sensed.all()
    alone, _ = sensing.sense(moving(args, 5), CrowdArgs(information="local"))
    assert not alone.own[..., -15:].any()


def test_short_training_episodes_count_their_own_steps_and_are_scored_whole(tmp_path):
    summary = train(tmp_path, CrowdArgs, num_steps=3, total_timesteps=24, eval_every=12)
    assert [row["global_step"] for row in runlog.load_checkpoint(tmp_path)["rows"]] == [12, 24]
    args, (actor,) = play.load_actors(runlog.load_checkpoint(tmp_path), tmp_path)
    with runlog.seeded(envs.TEST_SEED):
        world = drawn(dataclasses.replace(args, num_steps=25), 5)
    assert summary["eval"]["return"][0] == informarl.play_greedily(actor, world)["return"].nanmean()


def test_a_weight_that_leaves_its_optimisers_row_is_refused(tmp_path, short_episodes, monkeypatch):
    class Replacing(informarl.Learner):
        def descend(self, loss):
            super().descend(loss)
            self.critic.head.weight.data = self.critic.head.weight.data.clamp(-1, 1)

    monkeypatch.setattr(informarl, "Learner", Replacing)
    with pytest.raises(runlog.UserError, match="`critic` was given new memory"):
        train(tmp_path)


def test_the_local_control_ignores_everyone_and_the_global_one_sees_all():
    far, near = ([[0, 0], [x, 0], [0, 0.5]] for x in (3, 0.4))
    goals, obstacles = [[1, 1]] * 3, [[0.2, 0.2], [0.7, 0], [0, -0.8]]
    for information, differs in ("local", [False, False]), ("neighbourhood", [False, True]), ("global", [True, True]):
        actor = random_actor(Args(information=information))
        outputs = [logits(actor, scene(agents, goals, obstacles))[0, 0] for agents in (far, [[0, 0], [2, 0], [0, 0.5]], near)]
        assert [not torch.equal(outputs[0], x) for x in outputs[1:]] == differs


def test_work_per_agent_is_flat_in_a_crowd(monkeypatch):
    class Count(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            self.elements += out.numel() if isinstance(out, torch.Tensor) else 0
            return out

    tries, usual = [], envs.around  # drawing a layout calls this once for each try, and a larger crowd needs a few more
    monkeypatch.setattr(envs, "around", lambda *points: tries.append(1) or usual(*points))
    actor, per_agent, per_agent_and_try = random_actor(Args()), [], []
    for N in 100, 1000:
        tries.clear()
        with Count() as count:
            world = drawn(Args(num_agents=N, num_obstacles=N * 3 // 10, arena_size=math.sqrt(N / 10)), 1)
        per_agent_and_try.append(count.elements / N / len(tries))
        with Count() as count:
            world.reset()
            world.step(informarl.act(actor, world.observe(), None, explore=False)[0])
        per_agent.append(count.elements / N)
    assert per_agent[1] < 1.2 * per_agent[0]
    assert per_agent_and_try[1] < 1.2 * per_agent_and_try[0]


@RECIPES
def test_advantages_match_a_hand_calculation_whatever_the_scale_of_returns(recipe):
    args = recipe(num_envs=3, gae_lambda=1.0)
    learner = informarl.Learner(args)
    learner.moments.learn(torch.tensor([[[460.0], [540.0]]]))  # mean 500, deviation 40
    played = played_by(learner, 3)
    values = 500 + 40 * learner.critic(played.view)[0].detach()
    rewards = played.rewards.sum(2, keepdim=True) if recipe is PaperArgs else played.rewards
    future = 0 if recipe is PaperArgs else values[25]  # the paper's recipe alone treats the time limit as an ending
    returns = torch.stack(
        [sum(args.gamma ** (u - t) * rewards[u] for u in range(t, 25)) + args.gamma ** (25 - t) * future for t in range(25)]
    )
    _, batch = learner.prepare(learner.receive(played))
    mean, deviation = learner.moments()
    torch.testing.assert_close(batch.returns * deviation + mean, returns, atol=1e-2, rtol=1e-4)
    advantages = returns - values[:25]
    torch.testing.assert_close(
        batch.advantages, (advantages - advantages.mean()) / advantages.std(correction=0), atol=1e-3, rtol=0
    )


def test_advantages_stop_at_a_hole():
    rewards, values, known = torch.tensor([1.0, 2, 99, 4]), torch.tensor([1.0, 2, 3, 4, 5]), torch.tensor([1.0, 1, 0, 1])
    deltas = [1 + 0.5 * 2 - 1, 2 + 0.5 * 3 - 2, 0, 4 + 0.5 * 5 - 4]
    assert informarl.gae(rewards, values, known, 0.5, 0.5).tolist() == [deltas[0] + 0.25 * deltas[1], *deltas[1:]]


def test_the_learner_replays_the_memory_that_the_agents_had():
    args = PaperArgs()
    actor = random_actor(args)
    view, memory, stepwise = informarl.rollout(drawn(args, 2), actor).view, None, []
    for t in range(26):
        out, memory = actor(sensing.View(*(x.narrow(-4, t, 1) for x in view)), memory)
        stepwise.append(out)
    torch.testing.assert_close(actor(view)[0], torch.cat(stepwise), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        actor(sensing.View(*(x.narrow(-3, 1, 1) for x in view)))[0], actor(view)[0][:, 1:], atol=1e-4, rtol=0
    )


def test_exploration_draws_from_the_softmax():
    actor = random_actor(Args())
    view = sensing.sense(envs.Scene(*(x.expand(-1, -1, 4000) for x in moving(Args(), 1))), Args())[0]
    torch.nn.init.zeros_(actor.head.weight)
    actor.head.bias.data = torch.tensor([0.5, 0.3, 0.1, 0.07, 0.03]).log()
    shares = informarl.act(actor, view, None, explore=True)[0].flatten().bincount() / 12000
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.1, 0.07, 0.03], abs=0.012)


def test_agents_carry_their_memory_through_training_and_scoring():
    args = PaperArgs()
    actor = random_actor(args)
    actor.head.weight.data *= 1e5  # so sure of itself that a sample is the likeliest action
    with runlog.seeded(5):
        played = informarl.rollout(drawn(args, 4), actor)
    assert (actor(played.view)[0][:25].argmax(3, keepdim=True) == played.actions).all()
    assert informarl.evaluate(actor, args, 4, 5)["return"] == pytest.approx(played.rewards.sum(0).mean().item(), abs=1e-3)


@pytest.mark.parametrize("task, on_place", [("target", 5), ("formation", 5 + 5 * 0.6)])
def test_the_training_reward_is_the_official_one_with_the_stated_shaping(task, on_place):
    args = Args(env_id=task, num_agents=1)
    actor, world = random_actor(args), informarl.make_world(args, 1)
    actor.head.bias.data[0] = 1e4  # it never moves
    for obstacle, expected in ([9, 9], on_place), ([0.52, 0], on_place - 10):
        world.start = scene([[0.52, 0]], [[0.5 * (task == "target"), 0]], [obstacle])
        assert informarl.rollout(world, actor).rewards[0].item() == pytest.approx(expected, abs=0.01)


def test_the_teams_value_is_the_same_for_a_team_twice_over():
    args = PaperArgs(num_layers=1, layer_norm=False)  # a LayerNorm would hide a sum
    critic, view = informarl.Learner(args).critic, sensing.sense(moving(args, 2), args)[0]
    once, twice = (sensing.View(*(torch.cat([x] * n, -2).unsqueeze(-4) for x in view)) for n in (1, 2))
    torch.testing.assert_close(critic(once)[0], critic(twice)[0])


def test_near_field_features_look_ahead_to_a_collision():
    def closeness_after_one_step(speed):  # of a neighbour 0.15 away along the direction of the goal
        world = scene([[0, 0], [0.15, 0]], [[1, 0], [1, 1]], velocities=[[speed, 0.0], [-speed, 0.0]])
        return sensing.sense(world, Args())[0].nodes[0, 0, 0, 9].item()

    assert [closeness_after_one_step(v) for v in (1.0, 0.0, -1.0)] == pytest.approx([1, 1 / (1 + 1.5**2), 1 / (1 + 3**2)])


@pytest.mark.parametrize("task", envs.TASKS)
@pytest.mark.parametrize("assignment", ["learnt", "rule"])
def test_the_local_control_learns_nothing_of_others_through_its_choice_of_place(task, assignment):
    args = Args(env_id=task, information="local", assignment=assignment)
    actor, world = random_actor(args), moving(args, 50)
    other = world._replace(pos=torch.cat([world.pos[:1], -world.pos[1:]]))
    torch.testing.assert_close(logits(actor, other)[:, 0], logits(actor, world)[:, 0])


def test_goals_are_as_near_in_any_large_arena_as_in_the_standard_one():
    def mean_distance(size):
        env = envs.Navigation(1000, arena_size=size)
        env.reset()
        return env.to_go.mean().item()

    assert [mean_distance(size) for size in (1.49, 1.51, 10)] == pytest.approx([mean_distance(1)] * 3, rel=0.08)


def test_ppo_losses_match_torch_distributions():
    args = PaperArgs(num_envs=2)
    learner = informarl.Learner(args)
    view, batch = learner.prepare(learner.receive(played_by(learner, 2)))
    for net in learner.actor, learner.critic:
        torch.nn.init.normal_(net.head.weight, std=0.1)
    policy = torch.distributions.Categorical(logits=learner.actor(view)[0])
    ratio, advantage = (policy.log_prob(batch.actions[..., 0]) - batch.log_probs[..., 0]).exp(), batch.advantages[..., 0]
    gain = advantage * torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
    torch.testing.assert_close(
        informarl.actor_loss(args, learner.actor, view, batch)[0], -gain.mean() - 0.01 * policy.entropy().mean()
    )
    values = learner.critic(view)[0]
    held = batch.values + (values - batch.values).clamp(-0.2, 0.2)
    expected = 0.5 * torch.max((values - batch.returns) ** 2, (held - batch.returns) ** 2).mean()  # all errors are below 10
    torch.testing.assert_close(informarl.critic_loss(args, learner.critic, view, batch), expected)


@pytest.mark.parametrize(
    "recipe, imputer, rule, part",
    [
        (Args, "none", "masked", "record"),
        (Args, "gain", "all", "record"),
        (Args, "interpolate", "masked", "observation"),
        (Args, "interpolate", "masked", "action"),
        (PaperArgs, "interpolate", "masked", "reward"),
        (PaperArgs, "residual", "masked", "record"),
        (PaperArgs, "none", "masked", "record"),
        (PaperArgs, "none", "drop", "record"),
    ],
)
def test_nothing_lost_reaches_the_learner(recipe, imputer, rule, part):
    args = recipe(p_missing=0.3, imputer=imputer, update_rule=rule, lose=part, **TINY)
    true = played_by(informarl.Learner(args), 4)
    arrived = envs.Link([0.3] * 3).arrivals((torch.arange(26) < 25)[:, None].expand(4, -1, 3))

    def weights_after_changing(where):
        own, nodes, distance, sensed, sender = true.view
        where = where.transpose(0, 1)[..., None]
        obs, action, reward = (where & (part in ("record", name)) for name in ("observation", "action", "reward"))
        view = sensing.View(own + obs, nodes + obs, distance + obs, sensed ^ obs, sender * ~obs)
        torch.manual_seed(1)
        learner = informarl.Learner(args)
        learner.link.arrivals = lambda _: arrived
        sent = informarl.Rollout.to_time_limit(view, (true.actions + action[:25]) % 5, true.rewards + 9 * reward[:25])
        learner.learn(learner.receive(sent))
        return torch.cat([x.flatten().double() for name, x in learner.state_dict().items() if name != "stats"]).nan_to_num()

    unchanged = weights_after_changing(torch.zeros_like(arrived))
    assert torch.equal(weights_after_changing(~arrived), unchanged)
    assert not torch.equal(weights_after_changing(arrived), unchanged)


@pytest.fixture(scope="module")
def many_episodes():
    return played_by(informarl.Learner(Args()), 300)


@pytest.mark.parametrize(
    "options, share",
    [
        ({"imputer": "mean"}, 0.7),
        ({"imputer": "mean", "update_rule": "all"}, 1),
        ({"imputer": "none"}, 0.7**2),
        ({"imputer": "none", "reward": "team"}, 0.7**4),
        ({}, 0.7**2),  # by default only the team reward is imputed
        ({"reward": "team"}, 0.7),
        ({"update_rule": "drop"}, 0.7**6),
    ],
)
def test_each_rule_learns_from_its_share_of_steps(options, share, many_episodes):
    args = Args(p_missing=0.3, num_envs=300, **options)
    usable = informarl.Learner(args).receive(many_episodes, train_imputer=False).usable
    assert usable[:24].float().mean() == pytest.approx(share, abs=0.02)


def train(folder, recipe=Args, **options):
    return informarl.train(recipe(run_dir=str(folder), **TINY | options))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, informarl.train(Args(run_dir=str(folder), total_timesteps=24_000, eval_episodes=100, eval_every=64_000))


def played(folder, **flags):
    return {name: x[0] for name, x in play.score(play.Args(str(folder), **flags)).items()}


def test_a_short_run_beats_the_slides_transfers_and_needs_its_graph(trained):
    folder, summary = trained
    assert summary["eval"]["return"][0] > 63.21
    seven, blind = (played(folder, num_agents=7, episodes=100, hide_neighbours=hide) for hide in (False, True))
    assert seven["return"] > 61.16 and seven["collisions_per_agent"] < 0.75 * blind["collisions_per_agent"]


@pytest.mark.parametrize(
    "recipe, task, information",
    [
        (Args, "coverage", "global"),
        (Args, "formation", "graph"),
        (Args, "line", "local"),
        (PaperArgs, "target", "neighbourhood"),
        (PaperArgs, "coverage", "graph"),
        (PaperArgs, "line", "global"),
    ],
)
def test_every_task_and_control_trains_and_reloads(tmp_path, short_episodes, recipe, task, information):
    summary = train(tmp_path, recipe, env_id=task, information=information, random_obstacles=True, total_timesteps=20)
    again = played(tmp_path, episodes=5)
    assert again == {name: x[0] for name, x in summary["eval"].items()}


def test_the_step_size_falls_linearly_unless_told_not_to(tmp_path, short_episodes):
    for anneal, expected in (True, [0.003, 0.002, 0.001]), (False, [0.003] * 3):
        train(tmp_path / str(anneal), learning_rate=0.003, anneal_lr=anneal, total_timesteps=60, eval_every=20)
        rows = runlog.load_checkpoint(tmp_path / str(anneal))["rows"]
        assert [row["charts/learning_rate"] for row in rows] == pytest.approx(expected)


def test_a_seed_of_a_run_is_the_run_of_that_seed(tmp_path, short_episodes):
    train(tmp_path / "both", seed=3, num_seeds=2, total_timesteps=40)
    train(tmp_path / "second", seed=4, total_timesteps=40)
    both, second = (runlog.load_checkpoint(tmp_path / name)["state"]["learners"] for name in ("both", "second"))
    assert all(torch.equal(x, second[0][name]) for name, x in both[1].items())
    assert not torch.equal(both[0]["actor.head.weight"], both[1]["actor.head.weight"])


@RECIPES
@pytest.mark.parametrize("task", envs.TASKS)
def test_a_robot_with_its_own_readings_acts_as_in_the_simulator(recipe, task):
    trained_with = recipe(env_id=task, num_layers=1)
    robot = play.Robot(trained_with, random_actor(trained_with))
    args = dataclasses.replace(trained_with, num_agents=5)
    env, memory = drawn(args, 1).env, None
    for _ in range(15):
        view, moves = sensing.sense(env.scene, args)
        action, memory = informarl.act(robot.actor, view, memory, explore=False)
        pos, vel, marks, things = (x[..., 0] for x in env.scene)
        agents, goals, obstacles = ((x - pos[0]).norm(dim=1) < 1 for x in (pos, marks, things))
        goals[(marks - pos[0]).norm(dim=1).argmin()] = True
        if task == "target":
            readings = {
                "goal": marks[0],
                "agents": torch.stack([pos, vel, marks], 1)[agents][1:],
                "landmarks": marks[goals & ~agents],
            }
        else:
            readings = {"agents": torch.stack([pos, vel], 1)[agents][1:], "team_size": 5}
            readings["landmarks"] = marks[goals] if task == "coverage" else marks
        expected = int(moves.gather(2, action)[0, 0])
        assert robot(pos[0], vel[0], obstacles=things[obstacles], **readings) == expected
        env.step(torch.randint(5, (5, 1)))


def test_the_documented_robot_reaches_its_goal(trained):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/play.md").read_text(), re.DOTALL)
    scope = {}
    exec(code.replace("runs/target", str(trained[0])), scope)
    assert math.dist(scope["position"], scope["goal"]) < 0.05


def test_bad_readings_are_refused(trained):
    robot, readings = play.load_policy(trained[0]), {"position": (0, 0), "velocity": (0, 0), "goal": (1, 1)}
    for name, value in (
        ("goal", None),
        ("position", (math.nan, 0)),
        ("agents", [((0, 0), (0, 0))]),
        ("obstacles", [(1, 2), (3,)]),
    ):
        with pytest.raises(ValueError, match=name):
            robot(**readings | {name: value})


def test_play_prints_json_last_and_writes_a_gif_but_never_over_a_file(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(play, "FILMED_EPISODES", 1)
    gif = tmp_path / "my agents.gif"
    scores = play.score(play.Args(str(trained[0]), num_obstacles=0, episodes=2, gif=str(gif)))
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == scores and scores.keys() == trained[1]["eval"].keys()
    assert Image.open(gif).n_frames > 10
    with pytest.raises(runlog.UserError, match="new file"):
        played(trained[0], gif=str(gif))


def test_play_refuses_sizes_that_cannot_work(trained, tmp_path):
    train(tmp_path, information="global", total_timesteps=100)
    with pytest.raises(runlog.UserError, match="3 agents and 3 obstacles"):
        played(tmp_path, num_agents=7)
    with pytest.raises(runlog.UserError, match="--arena-size 3.4"):
        played(trained[0], num_agents=1000)


def test_play_scores_crosses_draws_and_loads_ia_marl(tmp_path, monkeypatch):
    monkeypatch.setattr(play, "FILMED_EPISODES", 1)
    small = {"total_timesteps": 2000, "batch_size": 32, "eval_episodes": 20, "num_seeds": 2, "env_id": "tag"}
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ia_marl.train(ia_marl.Args(run_dir=str(theirs), seed=2, **small))
    summary = ia_marl.train(ia_marl.Args(run_dir=str(ours), against=(str(theirs),), **small))
    crossed = play.score(play.Args(str(ours), against=(str(theirs),), episodes=20, gif=str(tmp_path / "tag.gif")))
    assert crossed == summary["eval"] != play.score(play.Args(str(ours), against=(str(ours),), episodes=20))
    assert Image.open(tmp_path / "tag.gif").n_frames > 10
    with pytest.raises(runlog.UserError, match="each of its 4 agents"):
        played(ours, num_agents=7)
    obs = envs.Tag(2).reset()
    expected = ia_marl.load_agents(str(ours)).act(obs)[3, :, 1].tolist()
    assert play.load_policy(ours, seed=1)(3, obs[3, :14, 1].tolist()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"p_missing": 1.0}, "probability"),
        ({"num_agents": 200}, "--arena-size"),
        ({"total_timesteps": 50}, "single update"),
        ({"reward": "shared"}, "--reward"),
        ({"information": "global", "num_agents": 62}, "at most 64"),
        ({"env_id": "line", "cuda_graphs": True}, "--cuda-graphs"),
        ({"num_minibatches": 9}, "--num-envs"),
        ({"radius": math.nan}, "--radius"),
        ({"num_steps": 26}, "--num-steps"),
        ({"num_envs": 10**8, "total_timesteps": 10**10}, "GB"),
        ({"learning_rate": 1e18, "total_timesteps": 1000}, "no longer finite"),
        ({"p_missing": 0.9, "update_rule": "drop", "num_agents": 7}, "single"),
    ],
)
def test_bad_flags_get_a_plain_message(tmp_path, options, message):
    with pytest.raises(runlog.UserError, match=message):
        train(tmp_path / "run", **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("graphs", [False, True])
def test_cuda_run_learns_and_opens_on_the_cpu(tmp_path, graphs):
    summary = informarl.train(Args(run_dir=str(tmp_path), total_timesteps=64_000, cuda_graphs=graphs, p_missing=0.1))
    assert json.loads((tmp_path / "args.json").read_text())["device"].startswith("cuda")
    assert summary["eval"]["return"][0] > 70 and played(tmp_path, cuda=False)["return"] > 70


@RECIPES
def test_a_run_that_imputes_nothing_stores_none_and_so_resumes_from_any_release(recipe):
    for flags in {}, {"p_missing": 0.2, "update_rule": "drop"}:
        informarl.check(args := recipe(**flags))
        assert not runlog.differences(dataclasses.asdict(args) | {"imputer": "none"}, args, extending=False)
    assert PaperArgs(p_missing_per_agent=(0, 0, 0.5)).imputer == "residual"


def test_a_memory_gets_the_last_neighbourhood_that_arrived_and_skips_actions_that_it_rules_out():
    args = PaperArgs(p_missing=0.4, imputer="mean", **TINY)
    learner = informarl.Learner(args)
    sent = played_by(learner, 4)
    arrived = learner.link.arrivals((torch.arange(26) < 25)[:, None].expand(4, -1, 3))
    learner.link.arrivals = lambda _: arrived
    learner.actor.head.bias.data[2] = -200  # so far from the policy that acted that a ratio could overflow
    view, batch = learner.prepare(learner.receive(sent))
    for episode, agent in itertools.product(range(4), range(3)):
        held = 0 * sent.view.nodes[:, 0, episode, agent]
        for t in range(25):
            held = sent.view.nodes[:, t, episode, agent] if arrived[episode, t, agent] else held
            assert torch.equal(view.nodes[:, t, episode, agent], held)
    assert torch.equal(batch.actor_weight > 0, arrived.transpose(0, 1)[:25, ..., None] & (sent.actions != 2))
    assert batch.log_probs.min() > -6


# An edit never goes wrong silently


@pytest.mark.parametrize(
    "options, named",
    [
        ({"imputer": "mean", "lose": "reward", "update_rule": "all"}, ["--imputer", "--lose", "--update-rule"]),
        ({"p_missing": 0.2, "update_rule": "drop", "imputer": "mean"}, ["--imputer"]),
        ({"information": "local", "num_layers": 2, "radius": 0.5}, ["--num-layers", "--radius"]),
        ({"centring": 1.0, "neighbourhood_size": 2}, ["--centring", "--neighbourhood-size"]),
        ({"p_missing": 0.2, "imputer": "mean", "burst_length": 3.0, "num_layers": 2}, []),
        ({}, []),
    ],
)
def test_each_flag_that_does_nothing_is_named_in_a_line_of_its_own(options, named, capsys):
    informarl.check(Args(**options))
    lines = "".join(capsys.readouterr()).splitlines()
    assert sorted(re.search("--[a-z-]+", line)[0] for line in lines) == named


def test_a_call_from_python_applies_its_flags_and_restores_the_callers_settings(tmp_path, short_episodes, monkeypatch):
    during = []
    monkeypatch.setattr(informarl.Learner, "descend", lambda *_: during.append(torch.get_float32_matmul_precision()))
    train(tmp_path, fast_matmul=True, total_timesteps=20)
    assert set(during) == {"medium"} and torch.get_float32_matmul_precision() == "highest"
    played(tmp_path, episodes=1)  # rounded products in training do not make the probe refuse the run


def test_descending_is_torch_s_adam_and_a_stored_state_of_that_one_carries_on():
    """Formats 1 and 2 stored torch's Adam. Three steps with it, then three with ours, equal six with it."""
    args = Args(gru=True, max_grad_norm=0.5)
    theirs, ours = informarl.Learner(args), informarl.Learner(args)
    adam = torch.optim.Adam(theirs.parameters(), args.learning_rate, eps=1e-5)

    def loss(learner):
        return sum((3 * weight).sin().sum() for weight in learner.parameters())

    for step in range(6):
        if step == 3:
            informarl.restore([ours], {"learners": [theirs.state_dict()], "adam": [adam.state_dict()["state"]]})
        if step >= 3:
            ours.descend(loss(ours))
        adam.zero_grad()
        loss(theirs).backward()
        for network in theirs.actor, theirs.critic:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_weight_that_a_loss_does_not_use_stays_where_it_is():
    learner = informarl.Learner(Args())
    head = learner.actor.head
    learner.descend(head.weight.sum() + head.bias.sum())
    weight, bias = head.weight.clone(), head.bias.clone()
    learner.descend(head.weight.sum())
    assert torch.equal(head.bias, bias) and (head.weight < weight).all()


def test_an_optimiser_that_nothing_would_step_is_refused():
    class WithAdamW(informarl.Learner):
        def __init__(self, args):
            super().__init__(args)
            self.adam = torch.optim.AdamW(self.parameters())

    with pytest.raises(runlog.UserError, match="Learner.descend"):
        informarl.make_learners(Args(), WithAdamW)


def test_an_added_network_is_trained_clipped_saved_and_resumed(tmp_path, short_episodes, monkeypatch):
    class WithExtra(informarl.Learner):
        def __init__(self, args):
            super().__init__(args)
            self.extra = torch.nn.Linear(1, 1, bias=False)
            self.actor.extra = torch.nn.Linear(1, 1, bias=False)
            self.extra.weight.data.zero_()
            self.actor.extra.weight.data.zero_()

        def descend(self, loss):
            super().descend(loss + 1e6 * (self.extra.weight + self.actor.extra.weight).sum())

    monkeypatch.setattr(informarl, "Learner", WithExtra)
    for steps in 20, 40:
        train(tmp_path, resume=True, total_timesteps=steps, anneal_lr=False)
    state = runlog.load_checkpoint(tmp_path)["state"]
    for name in "extra.weight", "actor.extra.weight":  # four steps of Adam down a constant slope
        assert state["learners"][0][name].item() == pytest.approx(-4 * 3e-3, rel=1e-3)
    assert max(state["optimisers"][0][f"{network}.mean"].abs().max() for network in range(3)) < 10


@pytest.mark.parametrize("extra", [lambda: [torch.nn.Linear(1, 1)], lambda: stacked.MLP(1, [1, 1])], ids=["list", "stacked"])
def test_a_network_that_adam_cannot_reach_is_refused(tmp_path, monkeypatch, extra):
    class Hiding(informarl.Learner):
        def __init__(self, args):
            super().__init__(args)
            self.actor.extra = extra()

    monkeypatch.setattr(informarl, "Learner", Hiding)
    with pytest.raises(runlog.UserError, match="extra"):
        train(tmp_path)


def test_an_edit_to_one_form_of_attention_alone_is_refused(monkeypatch):
    monkeypatch.setattr(informarl.Attention, "forward", lambda self, x_i, *_: self.w1(x_i))
    with pytest.raises(runlog.UserError, match="make_aggregation"):
        informarl.Learner(Args())


@pytest.fixture(scope="module")
def barely_trained(tmp_path_factory):
    """Its logits are still tiny, which makes an edit hardest to see."""
    folder = tmp_path_factory.mktemp("barely")
    train(folder, total_timesteps=100)
    return folder


def one_more_layer(args, inputs, width, usual=informarl.hidden_layers):
    return [*usual(args, inputs, width), torch.nn.Linear(width, width)]


EDITS = {
    "activation": (torch.nn.ReLU, "forward", lambda self, x: torch.nn.functional.leaky_relu(x, 0.1)),
    "layer": (informarl, "hidden_layers", one_more_layer),
    "features": (sensing, "LOOKS_AT_NEIGHBOUR", ((0, 0.15), (0.075, 0.1), (0.15, 0.15), (0.25, 0.35))),
    "damping": (envs, "DAMPING", 0.24),
    "contact": (envs, "CONTACT", 0.11),
    "goal": (envs, "ON_GOAL", 0.06),
    "collision cost": (sensing, "SCORED_COLLISION_COST", 4),
    "episode": (envs, "EPISODE_LENGTH", 24),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_code_neither_plays_nor_resumes_a_run_and_leaves_it_whole(barely_trained, monkeypatch, edit):
    before = {file: file.read_bytes() for file in barely_trained.iterdir()}
    monkeypatch.setattr(*EDITS[edit])
    for use in played, play.load_policy, lambda folder: train(folder, resume=True):
        with pytest.raises(runlog.UserError, match="code") as refusal:
            use(barely_trained)
        assert "\n" not in str(refusal.value)
    assert {file: file.read_bytes() for file in barely_trained.iterdir()} == before


def test_a_folder_without_a_probe_plays_and_resumes(barely_trained, tmp_path):
    saved = runlog.load_checkpoint(barely_trained)
    del saved["probe"]
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert played(tmp_path, episodes=2) == played(barely_trained, episodes=2)
    train(tmp_path, resume=True)
    assert runlog.load_checkpoint(tmp_path)["state"]["iteration"] == 2


def test_a_resumed_run_takes_its_flags_from_the_folder_and_lets_go_of_its_checkpoint(tmp_path, short_episodes, monkeypatch):
    train(tmp_path, reward="team", p_missing=0.2, total_timesteps=20)  # auto becomes residual
    mapped, tick = [], runlog.Run.tick
    maps = Path("/proc/self/maps")

    def look_and_tick(*given):
        mapped.append(maps.exists() and str(tmp_path) in maps.read_text())
        tick(*given)

    monkeypatch.setattr(runlog.Run, "tick", look_and_tick)
    informarl.train(Args(run_dir=str(tmp_path), resume=True, total_timesteps=40))
    assert mapped == [False] and runlog.load_checkpoint(tmp_path)["args"]["imputer"] == "residual"


def test_a_world_of_another_kind_needs_nothing_but_the_protocol(tmp_path, monkeypatch):
    class Signpost:
        """Each agent's one neighbour shows which of two actions pays."""

        num_actions, episode_length, scaled, capturable = 2, 1, True, False

        def __init__(self, args, batch):
            self.shape, self.names = (batch, args.num_agents, 1), list(range(args.num_agents))

        def draw(self):
            self.paid = torch.randint(2, self.shape)

        def observe(self):
            zero = torch.zeros(1, *self.shape)
            nodes = torch.cat([2.0 * self.paid[None] - 1, zero, zero + 1, zero], -1)
            return sensing.View(zero[0], nodes, zero, zero == 0, zero.long())

        def play(self, policy):
            actions, _ = policy(self.observe(), None)
            self.total = 2.0 * (actions == self.paid)
            view = self.observe().map(lambda field: torch.stack([field, field], sensing.TIME_AXIS))
            return sensing.Rollout.to_time_limit(view, actions[None], self.total[None])

        def returns(self):
            return self.total

        def metrics(self):
            return {"return": self.total.mean((1, 2))}

        def yardsticks(self):
            return {}

        def probe(self):
            return {}

    monkeypatch.setattr(informarl, "make_world", Signpost)
    summary = train(tmp_path, num_envs=32, total_timesteps=600, eval_every=1000, p_missing=0.2, imputer="mean")
    assert summary["eval"]["return"] == [2] and played(tmp_path, num_agents=7, episodes=9) == {"return": 2}


def test_an_edited_copy_scores_its_own_run_which_ours_refuses(tmp_path, monkeypatch, capsys):
    copied = "informarl", "sensing", "envs", "stacked", "runlog", "play"
    for name in copied:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    script = tmp_path / "informarl.py"
    script.write_text(script.read_text().replace("nn.ReLU(inplace=True)", "nn.Tanh()"))
    run = str(tmp_path / "run")

    with monkeypatch.context() as patch:  # as in a new process in that folder, which has none of our other files
        patch.syspath_prepend(tmp_path)
        for name in copied:
            patch.delitem(sys.modules, name)
        for name in "gain", "imputers", "ia_marl", "draw", "baselines_onpolicy", "baselines_offpolicy":
            patch.setitem(sys.modules, name, None)
        theirs = importlib.import_module("informarl")
        theirs.train(theirs.Args(run_dir=run, **TINY | {"total_timesteps": 100}))
        patch.setattr(sys, "argv", ["play.py", run, "--num-agents", "5", "--episodes", "2"])
        importlib.import_module("play").main()
    assert "return" in json.loads(capsys.readouterr().out.splitlines()[-1])
    with pytest.raises(runlog.UserError, match="code"):
        played(run)


def test_a_variant_finds_its_own_flags_when_it_scores_its_run(tmp_path, short_episodes, monkeypatch):
    @dataclasses.dataclass
    class Variant(Args):
        my_heads: int = 1

    monkeypatch.setattr(informarl, "make_aggregation", lambda args: informarl.Attention(args.graph_width, args.my_heads))
    summary = train(tmp_path, Variant, my_heads=2, total_timesteps=20)
    assert played(tmp_path, episodes=5)["return"] == summary["eval"]["return"][0]
