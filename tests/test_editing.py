"""An edit to the code, a call from Python or a new default never goes wrong silently."""

import dataclasses
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_runs import assert_same_run, at_tick, crash, refused, run, summary, table
from torch import nn

import envs
import gain
import ia_marl
import informarl
import play
import plot
import runlog
import stacked
from reproduce import curves

ROOT = Path(__file__).parents[1]
FORMAT1 = Path(__file__).parent / "format1"  # folders written by commit f8ff7bd, and what that commit made of them
EXPECTED = json.loads((FORMAT1 / "expected.json").read_text())
TINY = dict(num_envs=5, total_timesteps=750, learning_starts=50, batch_size=16, hidden_size=8, eval_episodes=5, run_dir="a")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(main, line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    main()


# Stored runs


@pytest.mark.parametrize("name", ["speaker_listener", "outside"])
def test_a_folder_of_format_1_acts_plots_and_resumes_as_it_did(name, monkeypatch):
    shutil.copytree(FORMAT1 / name, "a")
    then = EXPECTED[name]
    assert play.load_policy("a")(then["agent"], then["observation"]) == pytest.approx(then["action"], abs=1e-6)
    assert play.score(play.Args("a", episodes=2))["return"][0] < 0
    plot.main(plot.Args(("a",), Path("plots")))
    assert f"{summary('a')['eval']['return'][0]:.5g}" in Path("plots/curves.csv").read_text()

    rows = table("a")
    command(ia_marl.main, "ia_marl.py --resume --run-dir a --total-timesteps 750", monkeypatch)
    action = play.load_policy("a")(then["agent"], then["observation"])
    assert action == pytest.approx(then["action_after_750_steps"], abs=1e-5) and action != pytest.approx(
        then["action"], abs=1e-3
    )
    assert rows[0].items() <= table("a")[0].items() and table("a")[-1]["global_step"] == "750"
    first, second = json.loads(Path("a/args.json").read_text())["starts"]
    assert first["git_commit"].startswith("f8ff7bd") and second["from_step"] == 250


@pytest.mark.parametrize("name, longer", [("informarl", "600"), ("rule", "2100")])
def test_an_informarl_folder_of_format_1_scores_as_it_did_and_resumes(name, longer, monkeypatch):
    shutil.copytree(FORMAT1 / name, "a")
    assert play.score(play.Args("a", episodes=10, seed=0))["return"] == pytest.approx(EXPECTED[name]["return"], abs=1e-3)
    command(informarl.main, f"informarl.py --resume --run-dir a --total-timesteps {longer}", monkeypatch)
    assert table("a")[-1]["global_step"] == longer


@pytest.mark.parametrize("name, schema", [("speaker_listener", ia_marl.Args), ("informarl", informarl.Args)])
def test_every_flag_that_format_1_lacks_is_migrated(name, schema):
    """A new flag fails here until runlog.migrate gives it a value, or it is listed as one whose default changes nothing."""
    flags = {field.name for field in dataclasses.fields(schema)}
    harmless = {"loss_trace", "loss_pattern", "env_kwargs", "max_places", "progress_weight", "num_steps"}
    loaded = runlog.load_checkpoint(FORMAT1 / name)["args"]
    idle = set() if loaded["imputer"] == "gain" else {"gain_hiding"}
    assert flags - loaded.keys() <= harmless | idle

    stored = json.loads((FORMAT1 / name / "args.json").read_text()) | {"imputer": "gain"}  # GAIN has a new flag of its own
    migrated = runlog.migrate(stored, stored["script"], 1, FORMAT1 / name)
    assert flags - migrated.keys() <= harmless
    assert migrated["gain_hiding"] == 0


@pytest.mark.parametrize("script", ["ia_marl", "informarl"])
def test_resume_needs_no_other_flag(script, short_episodes, monkeypatch):
    flags, module = "--recipe paper --gamma 0.5 --total-timesteps 375 --num-seeds 1", sys.modules[script]
    run(script, f"{flags} --run-dir whole")
    with at_tick(3, crash):
        run(script, f"{flags} --run-dir typed --checkpoint-seconds 0")
    shutil.copytree("typed", "called")
    command(module.main, f"{script}.py --resume --run-dir typed", monkeypatch)
    assert_same_run("whole", "typed")
    with pytest.raises(runlog.UserError, match="--p-missing was 0.2, now 0.0"):  # a default that is written out counts
        module.train(module.Args(resume=True, run_dir="called", p_missing=0))
    module.train(module.Args(resume=True, run_dir="called"))
    assert_same_run("whole", "called")


@pytest.mark.parametrize(
    "flags, recipe, tau",
    [("--env-id tag", "tag", 0.1), ("--recipe tag", "tag", 0.1)]
    + [("--env-id tag --recipe tuned", "tuned", 0.01), ("--env-id tag --tau 0.5", "tag", 0.5)],
)
def test_tag_has_its_own_recipe_unless_another_is_typed_or_stored(flags, recipe, tau, short_episodes, monkeypatch):
    short = "--total-timesteps 100 --learning-starts 0 --batch-size 8 --eval-episodes 5 --no-pool --run-dir tag"
    command(ia_marl.main, f"ia_marl.py {flags} {short}", monkeypatch)
    command(ia_marl.main, "ia_marl.py --env-id tag --resume --run-dir tag --total-timesteps 200", monkeypatch)
    stored = runlog.stored_settings("tag")
    assert (stored["env_id"], stored["recipe"], stored["tau"], stored["total_timesteps"]) == ("tag", recipe, tau, 200)


def test_a_variant_gets_tag_s_recipe_too_but_for_what_it_sets_itself(short_episodes):
    @dataclasses.dataclass
    class Mine(ia_marl.Args):
        tau: float = 0.3

    short = {"total_timesteps": 100, "learning_starts": 0, "batch_size": 8, "eval_episodes": 5, "pool": False}
    ia_marl.train(Mine(env_id="tag", run_dir="mine", **short))
    stored = runlog.stored_settings("mine")
    assert (stored["recipe"], stored["actor_learning_rate"], stored["tau"]) == ("tag", 0.005, 0.3)


def test_tag_s_opponents_stay_with_the_run(short_episodes, monkeypatch):
    tag = "--env-id tag --p-missing 0 --total-timesteps 250"
    run("ia_marl", f"{tag} --seed 2 --run-dir fixed")
    run("ia_marl", f"{tag} --against fixed --run-dir a")
    against = play.score(play.Args("a", against=("fixed",), episodes=20))
    assert against != play.score(play.Args("a", against=("a",), episodes=20))

    old = torch.load("a/checkpoint.pt")
    del old["state"]["opponents"]  # format 1 had only their paths
    Path("old").mkdir()
    torch.save(old, "old/checkpoint.pt")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert play.score(play.Args("../old", episodes=20)) == against
    Path("../fixed").rename("moved")
    with pytest.raises(runlog.UserError, match="are gone: fixed"):
        play.score(play.Args("../old", episodes=20))
    assert play.score(play.Args("../a", episodes=20)) == against
    assert run("ia_marl", f"{tag} --run-dir ../a --resume --total-timesteps 375") == 0

    torch.save(torch.load("moved/checkpoint.pt") | {"diverged": [1]}, "moved/checkpoint.pt")
    assert refused(run("ia_marl", f"{tag} --against moved"), "Seeds [1] of the opponents in moved diverged")


def test_tag_meets_the_pool_unless_the_run_is_older_or_its_size_has_none(short_episodes, capsys, monkeypatch):
    tag = "--env-id tag --p-missing 0 --total-timesteps 250"
    run("ia_marl", f"{tag} --run-dir pool")
    run("ia_marl", f"{tag} --no-pool --run-dir alone")
    self_play = play.score(play.Args("pool", against=("pool",), episodes=50))
    assert play.score(play.Args("alone", episodes=50)) == self_play != play.score(play.Args("pool", episodes=50))

    old = torch.load("pool/checkpoint.pt") | {"format_version": 1}
    del old["args"]["pool"]
    Path("old").mkdir()
    torch.save(old, "old/checkpoint.pt")
    assert play.score(play.Args("old", episodes=50)) == self_play
    assert play.score(play.Args("old", episodes=50, pool=True)) == play.score(play.Args("pool", episodes=50))

    run("ia_marl", f"{tag} --num-predators 2 --run-dir two")
    assert "this run has --no-pool" in capsys.readouterr().err
    worlds = [curves.read_folder(Path(name)).world for name in ("pool", "alone", "two")]
    assert worlds == ["tag3", "tag3 self-play", "tag2 self-play"]

    monkeypatch.setattr(envs, "pool_file", lambda _: Path("gone.pt"))
    assert refused(run("ia_marl", f"{tag} --run-dir pool --resume"), "There is no pool gone.pt")


# Added networks


def add_to_agents(monkeypatch, add):
    init = ia_marl.Agents.__init__

    def edited(self, *args):
        init(self, *args)
        add(self)

    monkeypatch.setattr(ia_marl.Agents, "__init__", edited)


def second_critic(agents):
    agents.critic2 = agents.make_critic()
    agents.target_critic2 = agents.critic2.make_target()
    agents.critic2_adam = stacked.Adam(agents.critic2, 0.01)


def test_an_added_network_is_restarted_and_followed_like_the_others(monkeypatch):
    add_to_agents(monkeypatch, second_critic)
    agents = ia_marl.Agents(ia_marl.Args(), [3, 3], [2, 2], [False, False])
    before = agents.critic2.flat.clone()
    agents.critic2_adam.count += 5
    agents.smoothing = nn.Buffer(torch.tensor(0.25))
    agents.restart()
    assert agents.smoothing == 0.25
    assert (agents.critic2.flat != before).all() and agents.critic2.flat.std().item() == pytest.approx(
        before.std().item(), rel=0.05
    )
    assert torch.equal(agents.target_critic2.flat, agents.critic2.flat) and not agents.critic2_adam.count.any()
    agents.critic2.flat += 1
    stacked.update_targets(agents, torch.tensor([0.25, 0]))
    assert (agents.critic2.flat - agents.target_critic2.flat).mean(1).tolist() == pytest.approx([0.75, 1])


@pytest.mark.parametrize(
    "add, message",
    [
        (lambda agents: setattr(agents.actor, "head", nn.Linear(3, 3)), "`actor.head.weight` would never be trained"),
        (lambda agents: setattr(agents, "critic2", agents.make_critic()), "`critic2` would never be trained"),
        (lambda agents: setattr(agents, "more", [agents.make_critic()]), "`more` would not be trained or saved"),
        (lambda agents: (agents.actor.flat.mul_(0.1), stacked.require_as_drawn(agents)), "Set them in Agents.restart"),
        (second_critic, "`critic2_adam` has never taken a step"),
    ],
)
def test_a_network_that_would_not_learn_is_refused(add, message, monkeypatch):
    add_to_agents(monkeypatch, add)
    with pytest.raises(runlog.UserError, match=message):
        ia_marl.train(ia_marl.Args(**TINY))
    assert not Path("a/summary.json").exists()


# Probes


@pytest.mark.parametrize(
    "env_id, edit, sign",
    [
        ("speaker_listener", (torch.Tensor, "relu_", torch.Tensor.tanh), "actor"),
        ("speaker_listener", (envs, "DAMPING", 0.26), "world"),
        ("tag", (envs, "contact_force", lambda offset, *_: 0 * offset[:, 0]), "world"),
    ],
)
def test_a_run_of_other_code_is_refused_by_play_and_by_resume(env_id, edit, sign, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(*edit)
        ia_marl.train(ia_marl.Args(env_id=env_id, fast_matmul=True, **TINY))
        assert play.score(play.Args("a", episodes=2))
    before = Path("a/args.json").read_bytes()
    with pytest.raises(runlog.UserError, match=f"other code than this: its {sign}"):
        play.score(play.Args("a", episodes=2))
    with pytest.raises(runlog.UserError, match=f"other code than this: its {sign}"):
        ia_marl.train(ia_marl.Args(run_dir="a", resume=True, total_timesteps=1000))
    assert Path("a/args.json").read_bytes() == before


def test_rounding_does_not_trip_a_probe():
    ia_marl.train(ia_marl.Args(env_id="tag", **TINY))
    saved = runlog.load_checkpoint("a")
    for name, tensor in saved["state"]["learner"].items():
        if name.endswith("actor.flat"):
            tensor *= 1 + 1e-6 * torch.randn_like(tensor)
    assert ia_marl.load_agents("a", saved).args.env_id == "tag"


def test_resume_refuses_a_run_with_other_networks(monkeypatch):
    ia_marl.train(ia_marl.Args(**TINY))
    add_to_agents(monkeypatch, second_critic)
    with pytest.raises(runlog.UserError, match="other code .*critic2"):
        ia_marl.train(ia_marl.Args(run_dir="a", resume=True))


def test_resume_notices_an_edited_critic_and_play_does_not_mind(monkeypatch):
    ia_marl.train(ia_marl.Args(**TINY))
    q = ia_marl.Agents.q
    monkeypatch.setattr(ia_marl.Agents, "q", lambda *args, **kwargs: q(*args, **kwargs).tanh())
    assert play.score(play.Args("a", episodes=2))
    with pytest.raises(runlog.UserError, match="its critic answered otherwise"):
        ia_marl.train(ia_marl.Args(run_dir="a", resume=True))


# New worlds and imputers


def test_a_world_may_reuse_its_tensors():
    class Counter:
        names, obs_sizes = ["a"], [1]

        def reset(self):
            self.count = torch.zeros(1, 1, 1)
            return self.count

        def step(self, actions):
            return self.count.add_(actions.mul_(2)), self.count[0]

    episodes = envs.play(Counter(), lambda obs: torch.ones(1, 1, 1))
    assert episodes.obs.flatten().tolist() == list(range(0, 52, 2)) and episodes.actions.sum() == 25
    assert episodes.rewards.flatten().tolist() == [*range(2, 52, 2), 0]


def test_a_faulty_world_or_imputer_is_named_before_a_folder_is_made(monkeypatch):
    step = envs.Tag.step
    monkeypatch.setattr(envs.Tag, "step", lambda self, actions: (step(self, actions)[0], torch.zeros(self.batch)))
    assert refused(run("ia_marl", "--env-id tag"), "rewards must have the shape (4, 32)")
    monkeypatch.setattr(gain.GAIN, "fill", lambda self, x, exists: x)
    assert refused(run("ia_marl"), "a number for every hole") and not Path("runs").exists()


def test_a_world_with_chance_of_its_own_is_not_taken_for_other_code(monkeypatch):
    monkeypatch.setattr(envs, "uniform", lambda count, _, batch: torch.tensor(np.random.rand(count, 2, batch)).float())
    ia_marl.train(ia_marl.Args(**TINY | {"total_timesteps": 125}))
    assert play.score(play.Args("a", episodes=2))


# Calls from Python, threads and idle flags


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"critic": "Central"}, "--critic must be one of 'central', 'local'"),
        ({"batch_size": 1.5}, "--batch-size must be a whole number"),
        ({"standardise": "False"}, "--standardise must be True or False"),
        ({"against": "runs/x"}, "--against must be a tuple"),
        ({"recipe": "paper"}, r"RECIPES\['paper'\]"),
    ],
)
def test_a_call_from_python_is_checked(flags, message):
    with pytest.raises(runlog.UserError, match=message):
        ia_marl.train(ia_marl.Args(**TINY | flags))


def test_a_setting_that_would_be_dropped_is_refused():
    class Undeclared(ia_marl.Args):
        gamma = 0.99

    misspelt = ia_marl.Args(**TINY)
    misspelt.p_mising = 0.5
    for args, message in (Undeclared(**TINY), "gamma would be ignored"), (misspelt, "no flag called p_mising"):
        with pytest.raises(runlog.UserError, match=message):
            ia_marl.train(args)


@pytest.mark.parametrize("variable, threads", [(None, 1), ("2", 2)])
def test_a_call_from_python_has_the_command_s_settings_and_restores_the_caller_s(variable, threads, monkeypatch):
    def settings():
        flushes = (torch.tensor(1e-30) * 1e-10).item() == 0
        return torch.get_num_threads(), torch.get_float32_matmul_precision(), flushes

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"})
    if variable:
        os.environ["OMP_NUM_THREADS"] = variable
    torch.set_num_threads(2)
    inside, state, args = [], torch.get_rng_state(), ia_marl.Args(fast_matmul=True, **TINY | {"total_timesteps": 125})
    with at_tick(1, lambda: inside.append(settings())):
        ia_marl.train(args)
    assert inside == [(threads, "medium", True)] and settings() == (2, "highest", False)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "flags, idle",
    [
        ("", []),
        ("--p-missing 0 --imputer gain --lose action", ["--imputer", "--lose", "--pretrain-episodes"]),
        ("--imputer mean --num-predators 4 --cuda-graphs", ["--cuda-graphs", "--num-predators", "--pretrain-episodes"]),
    ],
)
def test_each_idle_flag_is_named_and_the_run_goes_on(flags, idle, short_episodes, capsys):
    assert run("ia_marl", f"{flags} --total-timesteps 125") == 0
    assert sorted(re.findall(r"^Note: (\S+) has no effect", capsys.readouterr().err, re.MULTILINE)) == idle


def test_code_in_a_run_folder_is_never_run():
    shutil.copytree(FORMAT1 / "outside", "a")
    Path("a/trap.py").write_text("open('sprung', 'w')")
    saved = torch.load("a/checkpoint.pt")
    saved["args"]["env_id"] = "a.trap"
    torch.save(saved, "a/checkpoint.pt")
    with pytest.raises(runlog.UserError, match="lies in a run folder"):
        play.score(play.Args("a"))
    assert not Path("sprung").exists()


# docs/extending.md

PAGE = (ROOT / "docs" / "extending.md").read_text()
EXAMPLES = {
    name: (code, lines) for code, name, lines in re.findall(r"```python\n(# (\w+).*?)```\s*```sh\n(.*?)```", PAGE, re.S)
}


@pytest.mark.parametrize("name", ["twin", "mean", "meet", "hold"])
def test_each_example_runs_as_written_and_beats_random_play(name, monkeypatch, capsys):
    assert len(EXAMPLES) == PAGE.count("```python") == 4
    code, lines = EXAMPLES[name]
    Path(f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(".")
    for line in lines.splitlines():
        with monkeypatch.context() as patch:  # each command starts from the stock code, as a new process would
            for module in ia_marl, informarl:
                for key in "Agents", "update", "make_env", "make_imputer", "make_aggregation":
                    patch.setattr(module, key, getattr(module, key, None), raising=False)
            _, *words = shlex.split(line)
            if words[0] == "-c":
                patch.setattr(sys, "argv", words[1:])
                exec(words[1])
                del sys.modules[name]
                played = json.loads(capsys.readouterr().out.splitlines()[-1])["return"][0]
                assert played == pytest.approx(summary(f"runs/{name}")["eval"]["return"][0], rel=0.3)
            else:
                patch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")

    result = summary(f"runs/{name}")
    if name == "mean":
        assert result["eval"]["return"][0] > 50
        with pytest.raises(runlog.UserError, match="other code"):
            play.score(play.Args("runs/mean"))
    else:
        assert result["eval"]["return"][0] > 0.7 * result["yardsticks"]["random_actions"][0]  # both are negative
    if name == "twin":
        state = runlog.load_checkpoint("runs/twin")["state"]["learner"]
        assert torch.equal(state["agents.critic2_adam.count"], state["agents.critic_adam.count"])
