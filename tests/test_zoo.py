"""PettingZoo in both directions, and the pictures. This file is also an environment module: --env-id test_zoo."""

import copy
import json
import pickle
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test, parallel_seed_test
from pettingzoo.utils import wrappers
from PIL import Image

import draw
import envs
import ia_marl
import play
import runlog
import zoo

SCENARIOS = ("speaker_listener", "tag", *envs.TASKS)


class Awkward(ParallelEnv):
    """The seed picks a kind from 0 to 5. An episode lasts 5 + kind % 3 steps and, for odd kinds, ends by termination.

    The pilot stays throughout. The scout is terminated after 1 + kind % 2 steps. The guest takes steps 2 and 3 and is
    then truncated. Each is paid the sum of its action, and the pilot's observation is one array, written over and over.
    """

    metadata = {"name": "awkward"}

    def __init__(self, max_cycles=7):
        self.possible_agents, self.max_cycles, self.panel = ["pilot", "scout", "guest"], max_cycles, np.zeros((2, 2))
        self.observation_spaces = {
            "pilot": spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
            "scout": spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiDiscrete([2, 2])),
            "guest": spaces.Box(0, 1, ()),
        }
        self.action_spaces = {
            "pilot": spaces.Box(np.array([[-3.0], [0.5]]), np.array([[7.0], [0.75]]), dtype=np.float64),
            "scout": spaces.Discrete(3, start=5),
            "guest": spaces.Box(1, 4, (), np.int8),
        }

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def observe(self):
        self.panel[:] = [[self.kind, self.t], [1000 * self.t, -5e4]]
        seen = {"pilot": self.panel, "scout": {"a": self.t - 1, "b": np.array([0, 1])}, "guest": np.array(1e-4 * self.t)}
        return {agent: seen[agent] for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.kind, self.t, self.agents = (seed or 0) % 6, 0, ["pilot", "scout"]
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents and all(self.action_spaces[a].contains(x) for a, x in actions.items())
        self.t += 1
        self.agents = self.agents + ["guest"] * (self.t == 2)
        over = self.t == 5 + self.kind % 3
        ended = {"pilot": over and self.kind % 2 == 1, "scout": self.t == 1 + self.kind % 2, "guest": False}
        timed_out = {"pilot": over and self.kind != 1, "scout": False, "guest": self.t == 4}  # kinds 3 and 5 report both
        rewards = {agent: float(np.sum(actions.get(agent, 0))) for agent in self.agents}
        flags = ({agent: flag[agent] for agent in self.agents} for flag in (ended, timed_out))
        result = self.observe(), rewards, *flags, {agent: {} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (ended[agent] or timed_out[agent])]
        return result


parallel_env = Awkward


def steady(obs):
    """The pilot pushes to -3 + 10 kind / 5 and to 0.75, the scout picks its third action, and the guest its second."""
    actions = torch.tensor([[0, 1, 0], [0, 0, 1], [-0.25, 0, 0]])[..., None].repeat(1, 1, obs.shape[2])
    actions[0, 0] = 0.4 * obs[0, 0] - 1
    return actions


@pytest.fixture
def altered(monkeypatch):
    """Makes a Bridge to Awkward with other spaces for the guest, or with `after(env, *results)` run on every step."""

    def bridge(after=None, observes=None, acts=None):
        class Altered(Awkward):
            def __init__(self):
                super().__init__()
                for table, space in (self.observation_spaces, observes), (self.action_spaces, acts):
                    table["guest"] = table["guest"] if space is None else space

            def step(self, actions):
                results = super().step(actions)
                if after is not None:
                    after(self, *results)
                return results

        monkeypatch.setitem(sys.modules, "altered", SimpleNamespace(parallel_env=Altered))
        torch.manual_seed(0)
        return zoo.Bridge("altered", {}, 20)

    return bridge


def small(tmp_path, **flags):
    defaults = dict(env_id="test_zoo", p_missing=0.2, total_timesteps=150, num_envs=10, pretrain_episodes=10, batch_size=16)
    defaults |= dict(hidden_size=16, learning_starts=10, update_every=40, eval_episodes=10, run_dir=str(tmp_path))
    return ia_marl.Args(**defaults | flags)


def test_an_environment_may_empty_the_actions_that_it_is_given(altered, monkeypatch):
    expected = altered().play(steady)
    usual = Awkward.step
    monkeypatch.setattr(Awkward, "step", lambda env, actions: (usual(env, actions), actions.clear())[0])
    torch.testing.assert_close(altered().play(steady), expected)


@pytest.mark.parametrize("copies", [64, 4])
def test_episodes_match_the_rules_of_the_environment(copies, monkeypatch):
    monkeypatch.setattr(zoo, "COPIES", copies)
    monkeypatch.setattr(zoo, "POOLS", {})
    torch.manual_seed(0)
    bridge = zoo.Bridge("test_zoo", {}, 30)
    assert (bridge.obs_sizes, bridge.action_sizes, bridge.discrete) == ([4, 7, 1], [2, 3, 1], [False, True, False])
    got = bridge.play(steady)
    kinds = got.obs[:, 0, 0, 0].int().tolist()
    assert set(kinds) == set(range(6)) and len(bridge.pool.copies) == min(copies, 30)
    want = envs.Episodes(*(torch.zeros(30, 8, 3, *width) for width in ([7], [3], [], [], [])))
    for b, kind in enumerate(kinds):
        lives = (0, 5 + kind % 3, kind % 2 == 0), (0, 1 + kind % 2, False), (2, 4, True)
        for i, (start, end, truncated) in enumerate(lives):
            want.acted[b, start:end, i] = want.live[b, start : end + truncated, i] = 1
            want.actions[b, start:end, i] = torch.tensor([[0.4 * kind - 1, 1, 0], [0, 0, 1], [-0.25, 0, 0]][i])
            want.rewards[b, start:end, i] = [2 * kind - 3 + 0.75, 7, 2][i]
            for t in range(start, end + 1):
                seen = [[kind, t, 1000 * t, -5e4], [t == 0, t == 1, t == 2, 1, 0, 0, 1], [1e-4 * t]][i]
                want.obs[b, t, i, : len(seen)] = torch.tensor(seen)
    torch.testing.assert_close(got, want, check_dtype=False)


def test_each_episode_keeps_its_place_in_the_batch_across_waves(monkeypatch):
    """The place says which seed's actor plays, so a policy that differs by place must be paid by place."""
    monkeypatch.setattr(zoo, "COPIES", 2)
    actions = torch.zeros(3, 3, 5)
    actions[0, 0], actions[0, 1] = torch.linspace(-1, 1, 5), -1
    assert zoo.Bridge("test_zoo", {}, 5).play(lambda _: actions).rewards[:, 0, 0].tolist() == [-2.5, 0, 2.5, 5, 7.5]


@pytest.mark.parametrize("continuous", [False, True])
def test_mpe2_through_the_bridge_is_mpe2_stepped_by_hand(continuous):
    module = pytest.importorskip("mpe2.simple_speaker_listener_v4")
    options = {"max_cycles": 6, "continuous_actions": continuous}
    bridge = zoo.Bridge(module.__name__, options, 2)
    with runlog.seeded(0):
        got = bridge.play(lambda obs: 2 * torch.rand(2, 5, 2) - 1)
    with runlog.seeded(0):
        env, seed = module.parallel_env(**options), torch.randint(2**31 - 1, (2,))[1].item()
    env.reset(seed=seed)
    for t in range(6):
        speaker, listener = got.actions[1, t].numpy()
        actions = [(x + 1) / 2 if continuous else x.argmax() for x in (speaker[:3], listener)]
        obs, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
        np.testing.assert_allclose(got.obs[1, t + 1, 1], obs["listener_0"], atol=1e-5)
        assert got.rewards[1, t].tolist() == pytest.approx(list(rewards.values()), abs=1e-5)
    assert got.obs.shape[1] == bridge.longest_episode == 7 and got.live.all()


@pytest.mark.parametrize(
    "space, ends",
    [
        (spaces.Box(-np.inf, np.inf, (1,)), [-10, 10]),
        (spaces.Box(50, np.inf, (1,)), [50, 60]),
        (spaces.Box(-np.inf, 3, (1,), np.int32), [-10, 3]),
        (spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)), [-10, 10]),
        (spaces.Box(0.1, 0.3, (1, 1), np.float16), [0.1, 0.3]),
        (spaces.Box(2, 2, ()), [2, 2]),
        (spaces.Box(0, 255, (1,), np.uint8), [0, 255]),
        (spaces.Box(0, 1, (1,), bool), [0, 1]),
    ],
)
def test_box_actions_span_the_space_and_stay_inside(space, ends):
    actions = zoo.decoder(space)(np.linspace(-1, 1, 101, dtype=np.float32)[:, None])
    assert all(map(space.contains, actions))
    assert [actions[0].item(), actions[-1].item()] == pytest.approx(ends, abs=1e-3)


@pytest.mark.parametrize(
    "which, space",
    [
        ("acts", spaces.MultiBinary(2)),
        ("acts", spaces.Dict(a=spaces.Discrete(2))),
        ("acts", spaces.Box(0, 1, (0,))),
        ("observes", spaces.Text(5)),
        ("observes", spaces.Tuple([spaces.Sequence(spaces.Discrete(2))])),
        ("observes", spaces.Dict(observation=spaces.Discrete(2), action_mask=spaces.MultiBinary(3))),
    ],
)
def test_an_unsupported_space_is_refused_by_name_before_play(which, space, altered):
    with pytest.raises(runlog.UserError, match=f"guest .*{re.escape(str(space))}"):
        altered(**{which: space})


@pytest.mark.parametrize(
    "after, message",
    [
        (lambda env, obs, *_: env.t == 3 and obs.update(guest=np.nan), "guest an observation that is NaN"),
        (lambda env, obs, *_: env.t == 7 and env.panel.fill(np.inf), "pilot an observation that is NaN"),
        (lambda env, obs, rewards, *_: rewards.update(scout=np.nan), "scout a reward that is NaN"),
        (lambda env, obs, *_: obs.update(pilot=np.zeros(1)), "pilot .* fits its space, Box"),
        (lambda env, *results: results[4]["pilot"].update(action_mask=[1]), "pilot .* action_mask"),
        (lambda env, *_: env.t == 3 and env.agents.append("scout"), "scout .* has finished"),
        (lambda env, *_: env.agents.append("stranger"), "stranger .* possible_agents"),
        (lambda env, *_: setattr(env, "t", min(env.t, 3)), "not ended after 8 steps"),
    ],
)
def test_a_fault_during_play_is_a_plain_message(after, message, altered):
    with pytest.raises(runlog.UserError, match=message):
        altered(after).play(steady)


def test_a_reward_paid_to_an_absent_agent_joins_its_nearest_record(altered):
    plain = altered(lambda *_: None).play(steady)
    paid = altered(lambda env, obs, rewards, *_: env.t in (1, 5) and rewards.update(guest=10 * env.t)).play(steady)
    extra = torch.zeros_like(plain.rewards)
    extra[:, 2, 2], extra[:, 3, 2] = 10, 50
    torch.testing.assert_close(paid.rewards, plain.rewards + extra)


def test_a_diverged_policy_still_sends_valid_actions():
    assert zoo.Bridge("test_zoo", {}, 2).play(lambda obs: torch.full((3, 3, 2), torch.nan)).rewards.isfinite().all()


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"env_id": "speaker_listner"}, "No module named 'speaker_listner'.*speaker_listener, tag"),
        ({"env_id": "./mine.py"}, "not the name of a module"),
        ({"env_id": "target"}, "informarl.py"),
        ({"env_id": "json"}, "has no parallel_env"),
        ({"env_id": "pettingzoo.test.example_envs.generated_agents_parallel_v0"}, "possible_agents"),
        ({"env_kwargs": "{max_cycles: 3}"}, "--env-kwargs takes a JSON object"),
        ({"env_kwargs": "[3]"}, "--env-kwargs takes a JSON object"),
        ({"env_kwargs": '{"cycles": 3}'}, "--env-kwargs.*'cycles'"),
    ],
)
def test_a_bad_name_or_option_is_refused_before_a_folder_is_made(flags, message, tmp_path):
    with pytest.raises(runlog.UserError, match=message):
        ia_marl.train(small(tmp_path / "run", **flags))
    assert not (tmp_path / "run").exists()


def test_an_absent_agent_is_not_a_lost_record(tmp_path):
    torch.manual_seed(0)
    bridge = zoo.Bridge("test_zoo", {}, 300)
    learner, episodes = ia_marl.Learner(small(tmp_path, p_missing=0.3), bridge), bridge.play(steady)
    table = learner.transmit(episodes)[1].table
    lost = table[0][..., learner.records.is_part["reward"]].isnan()  # (B, T + 1, N), read from the reward columns
    assert not lost[~episodes.acted].any()
    assert not table[0, :, 3:, learner.records.owner == 1].isnan().any()  # the scout's final observation is in row 1 or 2
    torch.testing.assert_close(lost.sum((0, 1)) / episodes.acted.sum((0, 1)), torch.full((3,), 0.3), atol=0.07, rtol=0)


@pytest.mark.parametrize(
    "imputer, rule",
    [
        ("gain", "masked"),
        ("random", "all"),
        ("token", "drop"),
        ("mean", "masked"),
        ("interpolate", "all"),
        ("residual", "masked"),
    ],
)
def test_every_imputer_and_update_rule_trains(imputer, rule, tmp_path):
    scores = ia_marl.train(small(tmp_path, imputer=imputer, update_rule=rule))["eval"]
    assert scores["return"][0] is not None and (rule == "drop" or scores["imputation_rmse"][0] > 0)


def test_training_repeats_and_finds_the_best_actions(tmp_path):
    """At best the pilot earns 7.75 on about 6 steps, the scout 7 on 1.5 and the guest 4 on 2: a mean of 21.7."""
    flags = dict(
        num_seeds=2, total_timesteps=600, update_every=5, batch_size=64, actor_learning_rate=0.01, eval_episodes=40, tau=0.1
    )
    first, second = (ia_marl.train(small(tmp_path / name, **flags)) for name in "ab")
    assert first["eval"] == second["eval"]
    assert min(first["eval"]["return"]) > 18 and max(first["yardsticks"]["random_actions"]) < 12


class Five(ParallelEnv):
    """Five steps, on each of which `a` earns 1 and `b` loses 2, whatever they do."""

    metadata = {"name": "five"}
    possible_agents, max_cycles, pay = ["a", "b"], 5, {"a": 1.0, "b": -2.0}

    def __init__(self):
        self.clock = {}

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.pay, value)

    def reset(self, seed=None, options=None):
        self.clock["t"], self.agents = 0, list(self.pay)
        return self.each(np.zeros(1)), self.each({})

    def step(self, actions):
        self.clock["t"] += 1
        over = self.clock["t"] >= 5
        self.agents = [] if over else self.agents
        return self.each(np.array([self.clock["t"]])), dict(self.pay), self.each(False), self.each(over), self.each({})


@pytest.fixture
def train_on(monkeypatch, tmp_path):
    def train(make, **flags):
        monkeypatch.setitem(sys.modules, "made", SimpleNamespace(parallel_env=make))
        flags = dict(env_id="made", p_missing=0.0, total_timesteps=60, num_envs=4) | flags
        return ia_marl.train(small(tmp_path / "run", **flags))["eval"]

    return train


def test_a_shared_clock_is_noticed_even_if_it_shows_only_at_the_end_of_a_long_episode(train_on):
    clock = {}

    class Long(Five):
        max_cycles = 25

        def step(self, actions):
            clock["t"] += 1
            over = clock["t"] >= 25
            self.agents = [] if over else self.agents
            return self.each(np.zeros(1)), dict(self.pay), self.each(False), self.each(over), self.each({})

        def reset(self, seed=None, options=None):
            clock["t"] = 0
            return super().reset()

    assert train_on(Long)["return/a"] == [25]


@pytest.mark.parametrize("num_envs", [1, 4])
def test_a_simulator_that_exists_once_scores_rightly(num_envs, train_on):
    clock, made = {}, []

    def make():
        made.append(Five())
        made[-1].clock = clock
        return made[-1]

    scores = train_on(make, num_envs=num_envs, num_seeds=2, p_missing=0.2, imputer="mean")
    assert scores["return/a"] == [5, 5] and scores["return/b"] == [-10, -10] and scores["return"] == [-2.5, -2.5]
    assert len(made) == min(num_envs, 2)


def test_copies_that_share_only_numpy_s_generator_still_play_side_by_side(monkeypatch):
    class Noisy(Five):
        def reset(self, seed=None, options=None):
            np.random.seed(seed)
            return super().reset()

        def step(self, actions):
            return self.each(np.random.rand(1)), *super().step(actions)[1:]

    monkeypatch.setitem(sys.modules, "made", SimpleNamespace(parallel_env=Noisy))
    assert zoo.Bridge("made", {}, 4).side_by_side > 1


def test_a_wrapper_s_own_limit_counts(train_on):
    class Rounds(wrappers.BaseParallelWrapper):
        max_cycles = 15

        def reset(self, seed=None, options=None):
            self.rounds = 1
            return self.env.reset(seed)

        def step(self, actions):
            obs, paid, ended, timed_out, infos = self.env.step(actions)
            if timed_out["a"] and self.rounds < 3:
                self.rounds += 1
                obs, timed_out = self.env.reset()[0], ended
            return obs, paid, ended, timed_out, infos

    assert train_on(lambda: Rounds(Five()))["return/a"] == [15]


def test_an_agent_that_never_appears_counts_for_nothing(train_on, tmp_path):
    class Haunted(Five):
        possible_agents, pay = ["a", "ghost", "b"], {"a": 1.0, "b": 1.0}

    scores = train_on(Haunted)
    assert scores["return"] == [5] and scores["return/ghost"] == [None]
    row = runlog.load_checkpoint(tmp_path / "run")["rows"][-1]
    assert row["charts/episodic_return"] == row["eval/return"] == row["eval/return/b"] == 5


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"reset": lambda self, seed: Five.reset(self)[0]}, r"reset\(\) .* observations, infos"),
        ({"reset": lambda self: Five.reset(self)}, "takes no seed"),
        ({"step": lambda self, actions: Five.step(self, actions)[:4]}, r"step\(\) .* 5 dictionaries"),
        ({"step": lambda self, a: ((r := Five.step(self, a))[0], {"__all__": 1}, *r[2:])}, "Pay each under its name"),
        ({"pay": {"a": np.ones(2), "b": 0}}, "one number"),
        ({"pay": {"a": np.ones(1), "b": torch.zeros(1)}}, None),
    ],
)
def test_an_older_api_trains_or_is_named(changes, message, train_on):
    if message is None:
        assert train_on(type("Old", (Five,), changes))["return/a"] == [5]
    else:
        with pytest.raises(runlog.UserError, match=message):
            train_on(type("Old", (Five,), changes))


def test_multidiscrete_actions_are_learnt(train_on, tmp_path):
    class Lock(Five):
        """Each right digit pays 1. `b` has a plain Box beside it."""

        def action_space(self, agent):
            return spaces.MultiDiscrete([3, 4], start=[0, 10]) if agent == "a" else spaces.Box(0, 1, (1,))

        def step(self, actions):
            assert self.action_space("a").contains(actions["a"])
            self.pay = {"a": (actions["a"] == [1, 13]).sum(), "b": 0}
            return super().step(actions)

    flags = dict(total_timesteps=600, update_every=4, batch_size=64, actor_learning_rate=0.003, tau=0.1, gamma=0)
    assert train_on(Lock, **flags)["return/a"] == [10]
    assert play.load_policy(tmp_path / "run")(0, [0.0]) == [1, 3]


def test_evaluation_never_holds_more_episodes_than_training_does(train_on, monkeypatch):
    shown, act = [], ia_marl.Agents.act
    monkeypatch.setattr(ia_marl.Agents, "act", lambda self, obs, **kw: shown.append(obs.shape[2]) or act(self, obs, **kw))
    assert train_on(Five, eval_episodes=130, num_envs=10)["return/a"] == [5] and max(shown) == 10


def test_play_draws_an_environment_that_renders(train_on, tmp_path):
    class Drawn(Five):
        def __init__(self, render_mode=None):
            super().__init__()
            self.render_mode = render_mode

        def render(self):
            return np.full((4, 6, 3), 50 * self.clock["t"], np.uint8) if self.render_mode == "rgb_array" else None

    train_on(Drawn, num_seeds=2)
    play.score(play.Args(str(tmp_path / "run"), episodes=2, gif=str(tmp_path / "a.gif")))
    with Image.open(tmp_path / "a.gif") as gif:
        gif.seek(7)
        assert (gif.n_frames, gif.size, gif.convert("RGB").getpixel((0, 0))) == (15, (6, 4), (100, 100, 100))
    del Drawn.render
    with pytest.raises(runlog.UserError, match="no picture"):
        play.score(play.Args(str(tmp_path / "run"), episodes=2, gif=str(tmp_path / "b.gif")))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_clones_play_other_layouts_and_lose_other_records(clone):
    original, layouts, losses = zoo.LoseRecords(zoo.parallel_env("tag"), 0.5), set(), set()
    for _ in range(4):
        env = clone(original)
        layouts.add(env.reset()[0]["prey_0"].tobytes())
        infos = [env.step(dict.fromkeys(env.agents, np.zeros(2)))[4] for _ in range(10)]
        losses.add(json.dumps([[info["arrived"] for info in step.values()] for step in infos]))
    assert len(layouts) == len(losses) == 4
    np.testing.assert_equal(env.reset(seed=3), original.reset(seed=3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("p_missing", [None, 0.4])
@pytest.mark.parametrize("env_id", SCENARIOS)
def test_pettingzoo_accepts_every_scenario(env_id, p_missing):
    def make():
        env = zoo.parallel_env(env_id)
        return env if p_missing is None else zoo.LoseRecords(env, p_missing, burst_length=3)

    parallel_api_test(make())
    parallel_seed_test(make)


@pytest.mark.parametrize("env_id", SCENARIOS)
def test_an_episode_fits_its_spaces_is_truncated_and_leaves_torch_alone(env_id):
    env, before = zoo.parallel_env(env_id, render_mode="rgb_array"), torch.get_rng_state()
    env.reset(seed=0)
    first, picture = env.state(), env.render()
    for t in range(25):
        actions = {agent: 1 if env_id in envs.TASKS else env.action_space(agent).high for agent in env.agents}
        obs, _, ended, timed_out, _ = env.step(actions)
        assert all(env.observation_space(agent).contains(x) for agent, x in obs.items())
        assert not any(ended.values()) and set(timed_out.values()) == {t == 24}
    assert picture.shape == (480, 480, 3) and picture.dtype == np.uint8 and (picture != env.render()).any()
    env.reset()
    assert env.state_space.contains(first) and (env.state() != first).any() and torch.equal(before, torch.get_rng_state())


def test_a_set_layout_pays_the_team_the_sum_of_own_rewards():
    env = zoo.parallel_env("target", num_agents=2)
    env.reset(options={"agents": [(0, 0), (0.5, 0.5)], "goals": [(0.35, 0.4), (0.5, 0.5)], "obstacles": []})
    obs, rewards, _, _, infos = env.step({"agent_0": 1, "agent_1": 0})
    np.testing.assert_allclose(obs["agent_0"], [0.5, 0, 0.05, 0, 0.3, 0.4], atol=1e-6)
    assert [infos[agent]["own_reward"] for agent in env.agents] == pytest.approx([-0.5, 5])
    assert list(rewards.values()) == pytest.approx([4.5, 4.5])


def test_a_scenario_refuses_bad_input():
    env, tag = zoo.parallel_env("line"), zoo.parallel_env("tag", num_predators=1)
    env.reset(), tag.reset()
    for call, message in [
        (partial(zoo.parallel_env, "spread"), "Choose from speaker_listener"),
        (partial(zoo.parallel_env, "tag", num_agents=3), "takes num_predators"),
        (partial(zoo.parallel_env, "speaker_listener", num_pairs=0), "1 or more"),
        (partial(zoo.parallel_env, "tag", render_mode="human"), "rgb_array"),
        (partial(zoo.parallel_env("tag").step, {}), "reset"),
        (partial(env.step, {"agent_0": 0, "agent_1": -1, "agent_2": 0}), "agent_1 needs"),
        (partial(tag.step, {"predator_0": [0, 0]}), "prey_0 needs"),
        (partial(tag.step, {"predator_0": [0, np.nan], "prey_0": [0, 0]}), "predator_0 needs"),
        (partial(env.reset, options={"goals": [(0, 0)] * 3}), "must be 2 finite"),
        (partial(zoo.LoseRecords, env, [0.1, 0.2]), "one for each"),
        (partial(zoo.LoseRecords, env, 20), "probability"),
        (partial(zoo.LoseRecords, env, 0.2, lose="obs"), "'observation'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("lose, burst_length", [("record", None), ("observation", 4), ("action", None), ("reward", 2)])
def test_the_wrapper_loses_what_link_loses_given_the_same_draws(lose, burst_length, monkeypatch):
    rates, moves = [0.5, 0.3, 0.6], {"pilot": np.full((2, 1), 0.5), "scout": 6, "guest": np.array(3, np.int8)}
    env, link = zoo.LoseRecords(Awkward(), rates, burst_length, lose), envs.Link(rates, burst_length, lose)
    for seed in range(12):
        env.reset(seed=seed)
        acted, arrived = torch.zeros(2, 1, 8, 3, dtype=torch.bool)
        for t in range(5 + seed % 3):
            actions = {agent: moves[agent] for agent in env.agents}
            obs, rewards, _, _, infos = env.step(actions)
            assert obs["pilot"][0, 1] == t + 1 and rewards["pilot"] == 1  # the agents themselves lose nothing
            assert {agent for agent in infos if "record" in infos[agent]} == set(actions)
            for i, agent in enumerate(env.possible_agents):
                acted[0, t, i], arrived[0, t, i] = agent in actions, infos.get(agent, {}).get("arrived", False)
            truth = {"observation": [[seed % 6, t], [1000 * t, -5e4]], "action": actions["pilot"], "reward": 1}
            truth |= {} if env.agents else {"final_observation": obs["pilot"]}
            gone = [] if arrived[0, t, 0] else [part for part in truth if lose == "record" or lose in part]
            np.testing.assert_equal(infos["pilot"]["record"], truth | dict.fromkeys(gone))
        draws = torch.from_numpy(np.random.default_rng([seed, 1]).random((1, 8, 3)))
        monkeypatch.setattr(torch, "rand", lambda _, draws=draws: draws)
        assert torch.equal(arrived, link.arrivals(acted) & acted)


def test_a_picture_puts_each_body_where_it_is():
    """An arena of 1 is drawn from -1.25 to 1.25 with y upwards, so at 250 pixels a unit is 100 of them."""
    env = envs.Navigation(1, "target", 2)
    env.place(*(torch.tensor(x)[..., None] for x in ([[-1, 1.0], [0, 0]], [[1, 1.0], [1, 0]], [[0, -1.0], [1e4, 1e4]])))
    picture = draw.frame(env, 250)
    assert [picture.getpixel(xy) for xy in ((25, 25), (125, 125), (125, 225))] == [*draw.PALETTE[:2], draw.GREY]
    marked = draw.frame(env, 250, radius=0.5, edges=torch.tensor([[[-0.6, -0.805], [0.6, -0.805]]]))
    for xy, covered in ((125, 85), True), ((125, 65), False), ((90, 205), True):
        assert (marked.getpixel(xy) != picture.getpixel(xy)) == covered


def test_the_examples_in_the_docs_run_as_written():
    page = (Path(__file__).parents[1] / "docs" / "pettingzoo.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for example in examples:
        exec(example, {})


def test_agilerl_trains_on_a_wrapped_scenario():
    pytest.importorskip("agilerl", reason="needs: pip install agilerl==2.58.0 peft==0.22.0")
    from agilerl.algorithms import MADDPG
    from agilerl.components.replay_buffer import ReplayBuffer
    from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy

    torch.manual_seed(0)
    for env_id in "speaker_listener", "target":
        env, memory = zoo.LoseRecords(zoo.parallel_env(env_id), 0.2), ReplayBuffer(1000)
        env.reset(seed=0)
        both = ([space(name) for name in env.agents] for space in (env.observation_space, env.action_space))
        learner = MADDPG(*both, agent_ids=env.possible_agents, batch_size=32, learn_step=10)
        before = torch.nn.utils.parameters_to_vector(learner.actors.parameters())
        _, fitness = train_multi_agent_off_policy(
            env, env_id, "MADDPG", [learner], memory, max_steps=300, evo_steps=100, verbose=False
        )
        after = torch.nn.utils.parameters_to_vector(learner.actors.parameters())
        assert len(memory) == 300 and np.isfinite(fitness).all() and after.isfinite().all() and (after != before).any()
