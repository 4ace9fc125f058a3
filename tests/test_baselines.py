"""The property that defines each baseline, and that each runs, resumes and plays as InforMARL does."""

import dataclasses
import itertools
import json
import signal
import sys

import pytest
import torch
from torch.testing import assert_close

import baselines_offpolicy as off
import baselines_onpolicy as on
import envs
import informarl
import play
import runlog
import sensing
from sensing import View

ALGOS = [*on.METHODS, *off.METHODS]
RECURRENT = ["rvdn", "rqmix", "rmaddpg", "rmatd3"]


def script(algo):
    return on if algo in on.METHODS else off


def settings(algo, recipe="tuned", **flags):
    tiny = {"num_envs": 4, "hidden_size": 8, "total_timesteps": 300, "eval_episodes": 5, "eval_every": 100}
    tiny |= {"buffer_size": 6, "batch_size": 3, "update_every": 40} if algo in off.METHODS else {"num_minibatches": 1}
    return script(algo).flags(algo, recipe)(**tiny | flags)


def fresh_learner(algo, **flags):
    return on.LEARNERS.get(algo, off.Learner)(settings(algo, **flags))


def learner_of(algo, **flags):
    learner = fresh_learner(algo, **flags)
    for weight in learner.parameters():  # fresh heads are too flat to show a difference, and targets equal their networks
        torch.nn.init.normal_(weight, std=0.3)
    return learner


def start_of(args, batch):
    return informarl.make_world(args, batch).env.reset()


def rollout(learner):
    world = informarl.make_world(learner.args, learner.args.num_envs)
    world.draw()
    return informarl.rollout(world, learner.actor)


def batch_of(learner):
    learner.store(learner.receive(rollout(learner)))
    return learner.sample()


def view_of(args, agents, obstacles=()):
    """One step of one episode, in which every goal is at (0.9, 0.3)."""
    pos, things = (torch.tensor(x).view(-1, 2, 1) for x in (agents, obstacles))
    scene = envs.Scene(pos, torch.zeros_like(pos), torch.tensor([0.9, 0.3])[:, None].expand_as(pos), things)
    return sensing.sense(scene, args)[0].as_one_step()


def test_qmix_is_monotonic_and_its_best_joint_action_is_each_agents_own():
    learner = learner_of("rqmix")
    inputs = batch_of(learner).view.own
    q = 3 * torch.randn(*inputs.shape[:3], 5)
    chosen = q[..., :1].clone().requires_grad_()
    (slope,) = torch.autograd.grad(learner.critic(chosen, inputs).sum(), chosen)
    assert (slope >= 0).all() and slope.std() > 0.1  # it is no mere sum
    joint = torch.tensor(list(itertools.product(range(5), repeat=3)))
    totals = torch.stack([learner.critic(q[:, :, range(3), actions, None], inputs) for actions in joint])
    assert_close(totals.amax(0), learner.critic(q.amax(3, keepdim=True), inputs))


@pytest.mark.parametrize("time_limit_ends", [False, True])
def test_vdn_fits_the_sum_of_its_agents_values_to_a_double_q_target(time_limit_ends):
    learner = learner_of("rvdn", time_limit_ends=time_limit_ends)
    batch = batch_of(learner)
    q, slow = (net(batch.view)[0].tolist() for net in (learner.actor.net, learner.target_net))
    errors = []
    for t, e in itertools.product(range(25), range(3)):
        total = sum(q[t][e][i][batch.actions[t, e, i]] for i in range(3))
        future = sum(slow[t + 1][e][i][q[t + 1][e][i].index(max(q[t + 1][e][i]))] for i in range(3))
        errors.append(total - batch.rewards[t, e].sum().item() - 0.9 * future * (t < 24 or not time_limit_ends))
    assert off.mixed_loss(learner, batch).item() == pytest.approx(sum(x * x for x in errors) / 75, rel=1e-4)


def test_qmix_mixes_this_state_now_and_the_next_in_its_target_and_skips_dropped_steps():
    learner = learner_of("rqmix")
    batch = batch_of(learner)
    q, slow, state = learner.actor.net(batch.view)[0], learner.target_net(batch.view)[0], batch.view.own
    for t in 0, 11, 24:
        now, then = slice(t, t + 1), slice(t + 1, t + 2)
        total = learner.critic((q[now] * off.one_hot(batch.actions[now])).sum(3, True), state[now])
        future = learner.target_critic((slow[then] * (q[then] == q[then].amax(3, True))).sum(3, True), state[then])
        only_t = batch._replace(usable=batch.usable & (torch.arange(25) == t)[:, None, None, None])
        expected = (total - batch.rewards[now].sum(2, True) - 0.9 * future).square().mean()
        assert_close(off.mixed_loss(learner, only_t), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("algo", ["rmaddpg", "rmatd3"])
def test_the_next_actions_are_the_target_actors_and_td3_draws_them(algo):
    learner = learner_of(algo)
    batch, asked = batch_of(learner), []
    learner.target_net.head.weight.zero_()
    learner.target_net.head.bias.copy_(torch.tensor([0.0, 0, 0, 1, 0]))
    learner.target_critic.forward = lambda *_: (None, lambda joint: asked.append(joint) or joint[..., :1])
    off.actor_critic_losses(learner, batch, False)
    share = asked[0].unflatten(3, (3, 5)).mean((0, 1, 2, 3))
    assert_close(share, torch.eye(5)[3] if algo == "rmaddpg" else learner.target_net.head.bias.softmax(0), atol=0.1, rtol=0)


def test_dgn_fits_each_agents_q_to_the_target_networks_best():
    learner = learner_of("dgn_atoc")
    batch = batch_of(learner)
    for net, values in (learner.actor.net, [1.0] * 5), (learner.target_net, [0.0, 7, 2, 0, 0]):
        net.head.weight.data.zero_()
        net.head.bias.data.copy_(torch.tensor(values))
    assert_close(off.gated_losses(learner, batch)[0], (1 - batch.rewards - 0.9 * 7).square().mean())


@pytest.mark.parametrize("algo", ["rqmix", "rmaddpg"])
def test_both_target_networks_move_a_share_tau_of_the_way(algo):
    learner = learner_of(algo, tau=0.25)
    pairs = [(learner.actor.net, learner.target_net), (learner.critic, learner.target_critic)]
    before = [torch.nn.utils.parameters_to_vector(slow.parameters()) for _, slow in pairs]
    learner.update(batch_of(learner))
    for old, pair in zip(before, pairs, strict=True):
        fast, slow = (torch.nn.utils.parameters_to_vector(net.parameters()) for net in pair)
        assert_close(slow, 0.75 * old + 0.25 * fast)


def test_a_target_weight_that_would_no_longer_follow_is_refused():
    learner = learner_of("rmaddpg")
    learner.learn(learner.receive(rollout(learner)))
    weight = learner.target_critic.head.weight
    weight.data = weight.data.clamp(-1, 1)
    with pytest.raises(runlog.UserError, match="`target critic` was given new memory"):
        learner.learn(learner.receive(rollout(learner)))


def test_a_message_goes_from_the_heard_to_the_hearer_alone():
    layer, h = informarl.Attention(16, 1), torch.randn(1, 1, 3, 16)
    heard = torch.zeros(1, 1, 3, 3, dtype=torch.bool)
    silent, heard[0, 0, 0, 2] = on.listen(layer, h, heard), True
    assert (on.listen(layer, h, heard) != silent).any(3).flatten().tolist() == [True, False, False]


@pytest.mark.parametrize("algo", ["emp", "gpg"])
def test_an_agent_hears_what_another_alone_observes(algo):
    """With one slot, agent 2 senses agent 1 but not the other way round. GPG's links run both ways."""
    learner = learner_of(algo, **{"max_neighbours": 1} if algo == "gpg" else {})
    actor = learner.actor
    view = view_of(learner.args, [(0.0, 0.0), (0.2, 0.0), (0.7, 0.0)])
    secret = view._replace(own=view.own + (torch.arange(3) == 2)[:, None])
    assert not torch.equal(actor(view)[0][0, 0, 1], actor(secret)[0][0, 0, 1])


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
@pytest.mark.parametrize("algo", ["gpg", "dgn_atoc"])
def test_the_local_methods_sense_what_informarl_senses(algo, recipe):
    theirs, ours = informarl.RECIPES[recipe](env_id="coverage"), settings(algo, recipe, env_id="coverage")
    scene = start_of(theirs, 4)
    assert_close(sensing.sense(scene, ours), sensing.sense(scene, theirs))


@pytest.mark.parametrize("biases", [(3.0, -2.0), (-2.0, 3.0)])
def test_td3_takes_the_smaller_target(biases):
    learner = learner_of("rmatd3")
    batch = batch_of(learner)
    with torch.no_grad():
        for critic, bias in (learner.critic, (0.0, 0.0)), (learner.target_critic, biases):
            critic.head.weight.zero_()
            critic.head.bias.copy_(torch.tensor(bias))
    assert_close(off.actor_critic_losses(learner, batch, False)[0], (batch.rewards + 0.9 * -2).square().mean())


@pytest.mark.parametrize("algo, expected", [("rmatd3", [False, True] * 2), ("rmaddpg", [True] * 4)])
def test_td3_alone_delays_its_actor(algo, expected):
    learner, moved = learner_of(algo), []
    batch = batch_of(learner)
    for _ in range(4):
        actor, critic = learner.actor.net.head.weight.clone(), learner.critic.head.weight.clone()
        learner.update(batch)
        moved.append(not torch.equal(actor, learner.actor.net.head.weight))
        assert not torch.equal(critic, learner.critic.head.weight)
    assert moved == expected


def test_the_actors_loss_does_not_move_the_critic():
    critics = []
    for updates in 0, 1:  # TD3 updates its actor on the second alone
        torch.manual_seed(0)
        learner = learner_of("rmatd3")
        learner.updates.fill_(updates)
        learner.update(batch_of(learner))
        critics.append(learner.critic.state_dict())
    assert_close(*critics, atol=0, rtol=0)


def test_maddpgs_critic_reads_every_action_and_tries_others_on_the_real_history():
    learner = learner_of("rmaddpg")
    batch = batch_of(learner)
    inputs, other = batch.view.own[:-1], batch.actions.clone()
    other[:, :, 2] = (other[:, :, 2] + 1) % 5
    q, had_they_played = learner.critic(inputs, off.from_each(off.one_hot(batch.actions)))
    tried = had_they_played(off.from_each(off.one_hot(other)))
    assert (tried - q).abs().amax((0, 1)).min() > 1e-4  # agent 2's action matters to everyone's Q
    for t in 0, 7:
        history = torch.cat([batch.actions[:t], other[t:]])
        assert_close(tried[t], learner.critic(inputs, off.from_each(off.one_hot(history)))[0][t])


@pytest.mark.parametrize("algo", ["gpg", "emp", "dgn_atoc"])
def test_renumbering_the_agents_renumbers_their_outputs(algo):
    learner = learner_of(algo, num_agents=5)
    net, start = getattr(learner.actor, "net", learner.actor), start_of(learner.args, 6)
    order = torch.tensor([3, 0, 4, 1, 2])
    shuffled = start._replace(pos=start.pos[order], landmarks=start.landmarks[order])
    before, after = (net(sensing.sense(s, learner.args)[0].as_one_step())[0] for s in (start, shuffled))
    assert_close(before[:, :, order], after, atol=1e-4, rtol=1e-4)
    assert before.std(2).min() > 0


def test_gpg_alone_still_knows_its_own_goal():
    learner = learner_of("gpg")
    here, there = (learner.actor(view_of(learner.args, [spot]))[0] for spot in ((0.0, 0.0), (0.8, 0.3)))
    assert not torch.allclose(here, there)


@pytest.mark.parametrize("static", [False, True])
def test_gpg_relinks_unless_its_graph_is_static(static):
    """Agent 1 comes into agent 0's range on the second step. Only a message can tell 0 of the obstacle beyond."""
    actor, outputs = learner_of("gpg", static_graph=static).actor, []
    for obstacle in (1.3, 0.0), (1.0, 0.4):
        steps = [view_of(settings("gpg"), [(0.0, 0.0), (x, 0.0)], [obstacle]) for x in (1.1, 0.9)]
        outputs.append(actor(steps[1], actor(steps[0])[1])[0][0, 0, 0])
    assert torch.equal(*outputs) == static


@pytest.mark.parametrize("reward", ["own", "team"])
def test_reinforce_weighs_each_action_by_its_return_above_the_mean(reward):
    learner = learner_of("gpg", ent_coef=0.0, reward=reward)
    sent = rollout(learner)
    paid = sent.rewards if reward == "own" else sum(sent.rewards.split(1, 2))
    returns = torch.stack([sum(0.9 ** (k - t) * paid[k] for k in range(t, 25)) for t in range(25)])[..., 0]
    returns = torch.stack([step - step.mean() for step in returns])
    log_probs = torch.distributions.Categorical(logits=learner.actor(sent.view)[0][:-1]).log_prob(sent.actions[..., 0])
    assert_close(on.reinforce_loss(learner.args, learner.actor, sent)[0], -(log_probs * returns / returns.std()).mean())


def test_emp_acts_on_the_present_position_of_a_far_entity():
    actor = learner_of("emp").actor
    first, second = (actor(view_of(settings("emp"), [(0.0, 0.0), (0.5, 0.0)], [spot]))[0] for spot in ((1.5, 0.0), (0.0, 1.5)))
    assert not torch.equal(first[0, 0, 0], second[0, 0, 0])


@pytest.mark.parametrize("bias", [-1e3, 1e3])
def test_a_closed_atoc_gate_cuts_the_message(bias):
    learner = learner_of("dgn_atoc")
    learner.actor.net.gate[-1].bias.data.fill_(bias)
    views = (view_of(learner.args, [(0.0, 0.0), (0.9, 0.0)], [obstacle]) for obstacle in ((1.3, 0.0), (1.0, 0.4)))
    assert torch.equal(*(learner.actor.net(view)[0][0, 0, 0] for view in views)) == (bias < 0)


def test_the_atoc_gate_learns_to_close_where_listening_does_harm():
    learner = learner_of("dgn_atoc")
    net, batch = learner.actor.net, batch_of(learner)
    helps = batch.view.own[..., :1] > batch.view.own[..., :1].median()
    net.q = lambda view, listening: ((2.0 * helps - 1) * listening).expand(-1, -1, -1, 5)
    adam = torch.optim.Adam(net.gate.parameters(), 0.02)
    for _ in range(100):
        adam.zero_grad()
        off.gated_losses(learner, batch)[1].backward()
        adam.step()
    assert ((net.gate(batch.view.own) > 0) == helps).float().mean() > 0.9


def test_links_are_the_agents_within_the_radius():
    view = view_of(settings("gpg"), [(0.0, 0.0), (0.9, 0.0), (1.7, 0.0)], [(0.0, 0.2)])
    assert on.links(view)[0, 0].tolist() == [[False, True, False], [True, False, True], [False, True, False]]


@pytest.mark.parametrize("algo", ["rvdn", "rmaddpg"])
def test_memory_lasts_for_one_episode_and_no_longer(algo):
    """A replayed episode gives what an agent that lived it alone computed, step by step from a blank memory."""
    learner = learner_of(algo, batch_size=12)
    sent = [rollout(learner) for _ in range(2)]
    for part in sent:  # the second wraps round the ring, and leaves the last six episodes in it
        learner.store(learner.receive(part))
    lived = []
    for part, e in [(sent[0], 2), (sent[0], 3), *((sent[1], e) for e in range(4))]:
        memory, steps = None, []
        for t in range(26):
            out, memory = learner.actor.net(View(*(x[..., t : t + 1, e : e + 1, :, :] for x in part.view)), memory)
            steps.append(out[0, 0])
        lived.append(torch.stack(steps))
    for replayed in learner.actor.net(learner.sample().view)[0].unbind(1):
        assert any(torch.allclose(replayed, episode, atol=1e-4) for episode in lived)
    assert not torch.allclose(out, learner.actor.net(View(*(x[..., -1:, -1:, :, :] for x in part.view)))[0])


def test_exploration_is_epsilon_greedy_and_updates_keep_their_ratio():
    learner = learner_of("rvdn", exploration_steps=400)
    for _ in range(2):
        sent = rollout(learner)
        learner.learn(learner.receive(sent))
    assert learner.updates == 200 // 40
    epsilon, chance = (1 + 0.05) / 2, learner.actor(sent.view)[0].exp()
    assert_close(chance.sort().values, torch.tensor([epsilon / 5] * 4 + [1 - 0.8 * epsilon]).expand_as(chance))
    assert torch.equal(chance.argmax(3), learner.actor.net(sent.view)[0].argmax(3))


@pytest.mark.parametrize(
    "algo, flags", [("rvdn", {"imputer": "residual"}), ("rqmix", {}), ("rqmix", {"update_rule": "drop"})], ids=str
)
def test_nothing_lost_reaches_a_mixer(algo, flags):
    def weights(tamper_with):
        torch.manual_seed(0)
        learner = learner_of(algo, p_missing=0.2, **flags)
        view, actions, rewards, *_ = rollout(learner)
        arrived = learner.link.arrivals((torch.arange(26) < 25)[:, None].expand(4, -1, 3))
        learner.link.arrivals = lambda acted: arrived
        here = (arrived == (tamper_with == "arrived")).transpose(0, 1)[..., None] & (tamper_with != "nothing")
        view = view._replace(own=view.own + here, nodes=view.nodes + here)
        learner.learn(learner.receive(informarl.Rollout.to_time_limit(view, (actions + here[:25]) % 5, rewards + here[:25])))
        return torch.cat([x.flatten().double() for name, x in learner.state_dict().items() if name != "stats"])

    assert torch.equal(weights("nothing"), weights("lost")) and not torch.equal(weights("nothing"), weights("arrived"))


@pytest.mark.parametrize("rule", ["masked", "drop"])
def test_a_lost_input_is_interpolated_whole_or_else_held(rule):
    learner = learner_of("rvdn", p_missing=0.2, update_rule=rule)
    sent = rollout(learner)
    learner.link.arrivals = lambda acted: (torch.arange(26) != 5)[:, None].expand_as(acted)
    truth, received = sent.view.flat(), learner.receive(sent)
    assert_close(received.view.own[5], truth[4] if rule == "drop" else (truth[4] + truth[6]) / 2)
    assert (~received.usable[:, 0, 0, 0]).nonzero().flatten().tolist() == ([4, 5] if rule == "drop" else [5])


def test_an_imputed_agent_counts_in_the_total_but_is_not_trained():
    learner = learner_of("rvdn")
    batch = batch_of(learner)
    masked = batch._replace(usable=batch.usable & torch.tensor([True, False, True])[:, None])
    inputs = batch.view.own.requires_grad_()
    assert off.mixed_loss(learner, masked) == off.mixed_loss(learner, batch)
    (slope,) = torch.autograd.grad(off.mixed_loss(learner, masked), inputs)
    assert slope.abs().amax((0, 1, 3)).gt(0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "algo, task, recipe",
    [
        ("gpg", "line", "paper"),
        ("emp", "coverage", "tuned"),
        ("rvdn", "formation", "paper"),
        ("rqmix", "target", "tuned"),
        ("rmaddpg", "target", "paper"),
        ("rmatd3", "line", "tuned"),
        ("dgn_atoc", "target", "tuned"),
    ],
)
def test_each_method_trains_resumes_exactly_plays_and_transfers_if_it_can(tmp_path, algo, task, recipe, monkeypatch):
    whole, broken, tick = str(tmp_path / "whole"), str(tmp_path / "broken"), runlog.Run.tick
    args = settings(algo, recipe, env_id=task, run_dir=whole, total_timesteps=80, eval_every=80)
    assert (args.features, args.gamma) == (recipe, informarl.RECIPES[recipe].gamma)
    monkeypatch.setattr(envs, "EPISODE_LENGTH", 5)  # to save time
    scores = script(algo).train(args)["eval"]
    assert play.score(play.Args(whole, episodes=5)) == scores

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(runlog.Run, "tick", lambda *given: (signal.raise_signal(signal.SIGTERM), tick(*given)))
        script(algo).train(dataclasses.replace(args, run_dir=broken))
    script(algo).train(dataclasses.replace(args, run_dir=broken, resume=True))
    assert_close(*(runlog.load_checkpoint(folder)["state"] for folder in (whole, broken)), atol=0, rtol=0)

    if task == "target":
        others = [((x, 1), (0, 0), (1, 0)) for x in (0, 1)]
        assert play.load_policy(whole)((0, 0), (0, 0), (1, 1), others, [(2, 2)] * 3) in range(5)
    larger = play.Args(whole, num_agents=5, episodes=2)
    if algo in RECURRENT:
        pytest.raises(runlog.UserError, play.score, larger).match("works in no other")
    else:
        assert play.score(larger)["return"][0] < 25

    linear = torch.nn.Linear.forward  # an edit to the last layer, too small to change any action
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: linear(self, x) + 0.01 * (self.out_features == 5))
    pytest.raises(runlog.UserError, play.score, play.Args(whole)).match("code")


def test_emp_reads_every_entity_or_refuses_and_counts_only_what_it_reads(tmp_path):
    args = settings("emp", num_agents=61)  # with 3 obstacles, and 61 goals that these features do not read
    informarl.check(args)
    assert informarl.example_world(args).observe().sensed.sum(0).unique().tolist() == [63]
    pytest.raises(runlog.UserError, informarl.check, settings("emp", "paper", num_agents=31)).match("has 65")
    on.train(settings("emp", run_dir=str(tmp_path), total_timesteps=100))
    pytest.raises(runlog.UserError, play.score, play.Args(str(tmp_path), num_agents=62)).match("has 65")


@pytest.mark.parametrize("algo", ALGOS)
def test_each_method_learns_which_action_pays_in_which_state(algo):
    """Navigation itself takes tens of thousands of steps. Here the sign of the first input says whether 3 or 4 is paid."""
    flags = {"buffer_size": 200, "logit_penalty": 0.1} if algo in off.METHODS else {"learning_rate": 0.01}
    learner = fresh_learner(algo, gamma=0.0, hidden_size=32, num_agents=2, num_obstacles=0, **flags)
    view = rollout(learner).view
    for _ in range(40):
        view.own[..., 0] = 3 * torch.randn_like(view.own[..., 0]).sign()
        logits, paid = learner.actor(view)[0][:-1], 3 + (view.own[:-1, ..., :1] > 0)
        actions = torch.distributions.Categorical(logits=logits).sample()[..., None]
        learner.learn(learner.receive(informarl.Rollout.to_time_limit(view, actions, (actions == paid).float())))
        if (logits.argmax(3, keepdim=True) == paid).float().mean() > 0.95:
            return
    pytest.fail("it never learnt")


@pytest.mark.parametrize(
    "algo, flags, mention",
    [
        ("gpg", "--update-epochs 2", "--update-epochs"),
        ("emp", "--p-missing 0.2", "--p-missing"),
        ("gpg", "--algo gpgg", "gpgg"),
        ("gpg", "--num-envs 1", "2 or more"),
        ("rvdn", "--reward own", "--reward"),
        ("rvdn", "--p-missing 0.2 --imputer none", "--update-rule drop"),
        ("rqmix", "--buffer-size 3", "--buffer-size"),
        ("rqmix", "--buffer-size 1000000000", "GB of memory"),
        ("rmaddpg", "--update-every 0", "--update-every"),
        ("rmatd3", "--update-every 1e9", "--update-every"),
        ("dgn_atoc", "--tau 2", "--tau"),
    ],
)
def test_a_bad_flag_is_named_before_any_folder_is_made(tmp_path, monkeypatch, capsys, algo, flags, mention):
    monkeypatch.setattr(sys, "argv", ["script", "--algo", algo, "--run-dir", str(tmp_path / "a"), *flags.split()])
    with pytest.raises(SystemExit) as stop:
        script(algo).main()
    assert stop.value.code and mention in f"{stop.value.code} {capsys.readouterr().err}" and not (tmp_path / "a").exists()


def test_the_command_line_takes_its_defaults_from_the_method_and_the_recipe(tmp_path, monkeypatch):
    flags = "--algo=dgn_atoc --recipe paper --num-envs 4 --total-timesteps 100 --eval-episodes 5 --no-cuda --run-dir"
    monkeypatch.setattr(sys, "argv", ["script", *flags.split(), str(tmp_path)])
    off.main()
    stored = json.loads((tmp_path / "args.json").read_text())
    assert (stored["information"], stored["reward"], stored["features"]) == ("graph", "team", "paper")
    pytest.raises(runlog.UserError, off.train, off.Args(algo="rqmix")).match("flags")
    pytest.raises(runlog.UserError, off.train, off.flags("rmaddpg")(p_missing=0.5)).match("has no --p-missing")
