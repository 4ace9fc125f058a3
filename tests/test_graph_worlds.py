"""InforMARL in other people's worlds. This file is also an environment module: --env-id test_graph_worlds."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test

import baselines_offpolicy
import informarl
import play
import runlog
import zoo
from reproduce import curves


class Beacons(ParallelEnv):
    """An agent earns 1 for naming the colour of the one beacon that it senses. Agent k takes 2 + k + seed % 2 steps.

    Even agents end by termination, and odd ones by a time limit. Readings lie near 5,000, and empty slots hold `junk`.
    """

    metadata = {"name": "beacons"}
    max_cycles = 20

    def __init__(self, agents=2, slots=3, features=2, junk="nan", render_mode=None):
        self.possible_agents = [f"agent_{k}" for k in range(agents)]
        self.shape, self.junk = (slots, features), float(junk)

    def observation_space(self, agent):
        anything = -np.inf, np.inf
        own, neighbours = spaces.Box(*anything, (1,)), spaces.Box(*anything, self.shape)
        return spaces.Dict(own=own, neighbours=neighbours, sensed=spaces.MultiBinary(self.shape[0]))

    def action_space(self, agent):
        return spaces.Discrete(2, start=7)

    def observe(self):
        seen, self.colours = {}, {}
        for agent in self.agents:
            self.colours[agent] = self.random.integers(2)
            sensed = np.arange(self.shape[0]) == self.random.integers(self.shape[0])
            neighbours = np.full(self.shape, self.junk)
            neighbours[sensed] = 5000 + self.colours[agent]
            seen[agent] = {"own": np.array([1e4 * self.t]), "neighbours": neighbours, "sensed": sensed.astype(np.int8)}
        return seen

    def reset(self, seed=None, options=None):
        self.random, self.t, self.longer, self.agents = np.random.default_rng(seed), 0, seed % 2, self.possible_agents
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        rewards = {agent: float(actions[agent] == 7 + self.colours[agent]) for agent in self.agents}
        done = {agent: self.t == 2 + int(agent[-1]) + self.longer for agent in self.agents}
        ended = {agent: over and int(agent[-1]) % 2 == 0 for agent, over in done.items()}
        seen = self.observe()
        self.agents = [agent for agent in self.agents if not done[agent]]
        return seen, rewards, ended, {agent: done[agent] and not ended[agent] for agent in done}, {}

    def render(self):
        return np.full((8, 8, 3), 40 * self.t, np.uint8)


parallel_env = Beacons
SMALL = {"env_id": __name__, "num_envs": 16, "num_minibatches": 2, "total_timesteps": 150, "eval_episodes": 16}


def train(run_dir, recipe=informarl.Args, **flags):
    return informarl.train(recipe(run_dir=str(run_dir), **SMALL | flags))


def weights(run_dir):
    return runlog.load_checkpoint(run_dir)["state"]["learners"]


def test_it_learns_on_any_scale_under_loss_and_then_serves_other_sizes(tmp_path):
    run = tmp_path / "run"
    summary = train(run, total_timesteps=1200, p_missing=0.2)
    scores = {name: values[0] for name, values in summary["eval"].items()}
    assert 2 < scores["return/agent_0"] == scores["return/agent_1"] - 1 < 3  # every step pays
    assert summary["yardsticks"]["random_return"][0] < 0.7 * scores["return"]

    larger = play.score(play.Args(str(run), env_kwargs='{"agents": 4, "slots": 9}', episodes=16, gif=str(tmp_path / "a.gif")))
    assert 5 < larger["return/agent_3"][0] == larger["return/agent_0"][0] + 3 and (tmp_path / "a.gif").exists()
    with pytest.raises(runlog.UserError, match="needs 1 own features, 2 for each neighbour.*there are 1 own features, 3 for"):
        play.score(play.Args(str(run), env_kwargs='{"features": 3}'))
    with pytest.raises(runlog.UserError, match="--num-agents is for our tasks"):
        play.score(play.Args(str(run), num_agents=4))

    policy = play.load_policy(run)
    for colour in 0, 1:
        assert policy({"own": [0], "neighbours": [[np.nan] * 2, [5000 + colour] * 2], "sensed": [0, 1]}) == 7 + colour
    with pytest.raises(ValueError, match="NaN"):
        policy({"own": [0], "neighbours": [[np.nan] * 2], "sensed": [1]})
    assert curves.world_of(runlog.read_args(run)) == __name__


def test_endings_and_absent_agents_give_the_returns_of_a_sum_by_hand():
    args = informarl.Args(**SMALL, gamma=0.5, gae_lambda=1)
    learner = informarl.Learner(args)
    torch.nn.init.zeros_(learner.critic.head.weight)
    torch.nn.init.constant_(learner.critic.head.bias, 8)  # every value is 8
    world = informarl.make_world(args, 16)
    world.draw()
    sent = informarl.rollout(world, learner.actor)
    _, batch = learner.prepare(learner.receive(sent))
    mean, deviation = learner.moments()

    for episode, seed in enumerate(world.seeds):
        for agent, after_the_end in enumerate([0, 8]):  # a termination, and a time limit
            length = 2 + agent + seed % 2
            expected = sum(0.5**t * sent.rewards[t, episode, agent] for t in range(length)) + 0.5**length * after_the_end
            assert float(mean + deviation * batch.returns[0, episode, agent]) == pytest.approx(float(expected), abs=1e-4)
            assert batch.actor_weight[:, episode, agent, 0].tolist() == [t < length for t in range(4)]


@pytest.mark.parametrize("flags", [{"imputer": "residual"}, {"recipe": informarl.PaperArgs, "update_epochs": 1}])
def test_empty_slots_a_pause_and_other_seeds_change_no_weight(tmp_path, flags):
    flags = flags | {"p_missing": 0.2, "anneal_lr": False}
    train(tmp_path / "whole", **flags, num_seeds=2, seed=1)
    train(tmp_path / "paused", **flags, seed=2, env_kwargs='{"junk": 1e30}', total_timesteps=50)
    train(tmp_path / "paused", **flags, seed=2, resume=True)
    torch.testing.assert_close(weights(tmp_path / "paused")[0], weights(tmp_path / "whole")[1], rtol=0, atol=0)


def test_a_lost_reading_does_not_reach_the_scale_of_the_inputs():
    args = informarl.Args(**SMALL, p_missing=0.5)
    world = informarl.make_world(args, 16)
    world.draw()
    sent = informarl.rollout(world, informarl.Learner(args).actor)
    learnt = []
    for error in 0, 777:
        with runlog.seeded(3):
            learner = informarl.Learner(args)
        with runlog.seeded(4):
            lost = ~learner.link.arrivals(sent.acted[..., 0].transpose(0, 1)).transpose(0, 1)[..., None]
        view = sent.view._replace(own=sent.view.own + error * lost, nodes=sent.view.nodes + error * lost)
        with runlog.seeded(4):
            learner.learn(learner.receive(sent._replace(view=view)))
        learnt.append(learner.state_dict())
    torch.testing.assert_close(*learnt, rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (
            {"env_id": "zoo", "env_kwargs": '{"env_id": "target"}'},
            r"needs observations of Dict\(own=Box.*agent_0 of zoo has Box",
        ),
        ({"env_id": "covrage"}, "Cannot import --env-id covrage"),
        ({"env_id": "tag"}, "a scenario of ia_marl.py"),
        ({"num_layers": 2}, "--num-layers 1"),
        ({"information": "neighbourhood"}, "which neighbours are nearest"),
    ],
)
def test_what_cannot_train_is_refused_before_there_is_a_folder(tmp_path, flags, cause):
    with pytest.raises(runlog.UserError, match=cause):
        train(tmp_path / "run", **flags)
    with pytest.raises(runlog.UserError, match="Only informarl.py takes other worlds"):
        baselines_offpolicy.train(baselines_offpolicy.flags("rvdn")(env_id=__name__, run_dir=str(tmp_path / "run")))
    assert not (tmp_path / "run").exists()


def test_an_exported_graph_holds_what_lies_within_the_radius_nearest_first(tmp_path):
    env = zoo.parallel_env("target", observation="graph", num_agents=2, radius=0.7)
    layout = {"agents": [(0, 0), (0.5, 0)], "goals": [(0, 0.9), (0.5, 0.25)], "obstacles": [(0, -0.25)]}
    seen = env.reset(seed=0, options=layout)[0]["agent_0"]
    assert seen in env.observation_space("agent_0") and seen["sensed"].tolist() == [1, 1, 1, 0, 0, 0]
    obstacle, agent, goal = (
        [0, 0, 0, -0.25, 0, -0.25, 0, 0, 1],
        [0, 0, 0.5, 0, 0.5, 0.25, 1, 0, 0],
        [0, 0, *[0.5, 0.25] * 2, 0, 1, 0],
    )
    assert seen["neighbours"].tolist() == [obstacle, agent, goal] + [[0] * 9] * 3

    parallel_api_test(zoo.parallel_env("line", observation="graph", max_neighbours=2), num_cycles=25)
    options = json.dumps({"env_id": "coverage", "observation": "graph"})
    summary = train(tmp_path, env_id="zoo", env_kwargs=options, num_envs=2, total_timesteps=50, eval_episodes=1)
    assert summary["eval"]["return"][0] < 0


def test_the_wrapper_in_the_docs_reads_mpe2_rightly():
    page = (Path(__file__).parents[1] / "docs" / "pettingzoo.md").read_text()
    module = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], module)
    env = module["parallel_env"](N=4)
    seen = env.reset(seed=0)[0]["agent_1"]
    world = env.unwrapped.world
    me = world.agents[1]
    others = [thing.state.p_pos - me.state.p_pos for thing in world.landmarks + world.agents if thing is not me]
    assert seen in env.observation_space("agent_1")
    np.testing.assert_allclose(seen["neighbours"][:, :2], others, atol=1e-6)
