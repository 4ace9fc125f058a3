"""Replaying a measured link: --loss-trace."""

from pathlib import Path

import numpy as np
import pytest
import torch
from test_runs import assert_same_run, at_tick, crash, refused, run

import envs
import play
import runlog
import zoo

ORBIT = Path(__file__).parents[2] / "shared" / "data" / "orbit-loss-trace.csv"
ARRIVED = np.random.default_rng(0).random((60, 3)) < 0.7  # (steps, agents)
ROWS = [(step, agent, int(x)) for (step, agent), x in np.ndenumerate(ARRIVED)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(rows=ROWS, header="step,agent,arrived", row="{0},{1},{2}"):
    return "\n".join([header, *(row.format(*cells) for cells in rows)]) + "\n"


def link(content, agents=3, **flags):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    names = [f"agent_{k}" for k in range(agents)] if isinstance(agents, int) else agents
    return envs.Link.from_flags(envs.LossArgs(loss_trace="t.csv", **flags), names)


def test_a_trace_reads_the_same_however_it_was_saved():
    for content in [
        text(),
        "\ufeff" + text().replace(",", ";").replace("\n", "\r\n"),
        text().replace(",", "\t").encode("utf-16"),
        text(ROWS[::-1], "Arrived, STEP ,note,Agent", '{2}, {0} ,"a, b",{1}'),
        text([(t, i, "TRUE" if x else "false") for t, i, x in ROWS]).replace("\n", "\n\n,,\n"),
        "Our radio\n\n" + text([(t + 100, 9 + i, x) for t, i, x in ROWS], '"step","agent","arrived"', "{0}.0,{1},{2}.0"),
        text(row="{0},Agent_{1},{2}"),
        text([(t, 9 + i, x) for t, i, x in ROWS], row="{0},node{1},{2}"),
    ]:
        assert (~link(content).trace).tolist() == ARRIVED.tolist(), content[:80]


def test_agents_are_matched_by_name_or_else_in_rising_order():
    named = text([(t, ["speaker_0", "listener_0", "spare"][i], x) for t, i, x in ROWS])
    assert (~link(named, ["speaker_0", "listener_0"]).trace).tolist() == ARRIVED[:, :2].tolist()
    assert (~link(text(), 2).trace).tolist() == ARRIVED[:, :2].tolist()
    with pytest.raises(runlog.UserError, match="this world's names: agent_0, agent_1"):
        link(named, 2)
    with pytest.raises(runlog.UserError, match="this world's names"):  # or agent_0 would get the losses of agent_1
        link(text(row="{0},agent_{1},{2}"), ["adversary_0", "agent_0", "agent_1"])


@pytest.mark.parametrize(
    "content, message",
    [
        (text(ROWS[:10] + ROWS[11:]), "gap: no row for step 3 of agent 1"),
        (text(ROWS[:9] + ROWS[12:]), "gap: no row for step 3"),
        (text(ROWS + ROWS[:1]), "duplicate in line 182"),
        (text([row for row in ROWS if row[1] < 2]), "too few agents: 2, where this world has 3"),
        (text(ROWS[: 3 * 24]), "shorter than an episode: 24 steps"),
        (text(header="step,agent,lost"), "header"),
        (text([]), "no rows"),
        (text([(0, 0, 0.5)]), "line 2"),
        (text([(0, 0, "")]), "line 2"),
        (("é" + text()).encode("latin-1"), "UTF-8"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_faulty_trace_gets_its_cause(content, message):
    with pytest.raises(runlog.UserError, match=message):
        link(content)


def test_each_episode_replays_one_stretch_for_all_agents():
    stretches = {ARRIVED[start : start + 25].tobytes() for start in range(36)}
    arrived = link(text()).arrivals((torch.arange(26) < 25)[:, None].expand(2000, 26, 3))
    assert {episode[:25].numpy().tobytes() for episode in arrived} == stretches
    assert torch.equal(arrived[:, 25], arrived[:, 24])

    env, seen = zoo.LoseRecords(zoo.parallel_env("target"), loss_trace="t.csv"), set()
    for seed in range(4):
        env.reset(seed=seed)
        infos = [env.step(dict.fromkeys(env.agents, 0))[4] for _ in range(25)]
        seen.add(np.array([[info["arrived"] for info in step.values()] for step in infos]).tobytes())
    assert seen <= stretches and len(seen) > 1


def test_the_usable_share_is_counted_in_the_trace():
    """Both agents lose the same half of the steps in one outage, so (1 - p)^2 and its square would be far too low."""
    outage = text([(t, i, int(t < 51)) for t in range(101) for i in range(2)])
    assert link(outage, 2).usable_share("masked").tolist() == link(outage, 2).usable_share("drop").tolist() == [0.5, 0.5]
    assert link(outage, 2, lose="reward").usable_share("masked").tolist() == [0.51, 0.51]


def test_the_paper_s_recipe_slows_its_updates_by_that_share():
    Path("t.csv").write_text(text([(t, i, int(t % 10 < 6)) for t in range(101) for i in range(2)]))
    assert run("ia_marl", "--recipe paper --p-missing 0 --loss-trace t.csv --imputer mean --run-dir a") == 0
    assert runlog.load_checkpoint("a")["rows"][-1]["charts/updates"] == len(range(100, 1001, 200))  # the share is 0.5


@pytest.mark.parametrize("script", ["ia_marl", "informarl"])
def test_a_run_needs_the_file_only_once_and_notices_a_changed_one(script, short_episodes):
    Path("t.csv").write_text(text())
    flags = "--p-missing 0 --loss-trace t.csv --total-timesteps 375"
    assert refused(run(script, "--loss-trace t.csv"), "Leave out --p-missing")
    assert refused(run(script, "--p-missing 0 --loss-trace none.csv"), "none.csv")
    assert run(script, f"{flags} --run-dir whole") == 0
    with at_tick(3, crash):
        run(script, f"{flags} --run-dir broken --checkpoint-seconds 0")
    Path("t.csv").write_text(text([(0, 0, 1 - ROWS[0][2]), *ROWS[1:]]))
    assert refused(run(script, f"{flags} --run-dir broken --resume"), "--loss-trace now holds other losses")
    assert refused(run(script, f"{flags} --run-dir broken --resume --loss-trace None"), "--loss-trace now holds other")
    Path("t.csv").unlink()
    assert run(script, f"{flags} --run-dir broken --resume") == 0
    assert_same_run("whole", "broken")
    Path("moved.csv").write_text(text(ROWS[::-1]))
    assert run(script, f"{flags} --loss-trace moved.csv --run-dir broken --resume") == 0
    assert play.score(play.Args("broken", episodes=2)) == play.score(play.Args("whole", episodes=2))
    shares = [x for tag, x in runlog.load_checkpoint("whole")["rows"][-1].items() if "usable_share" in tag]
    assert 0.2 < min(shares) <= max(shares) < 0.8


@pytest.mark.skipif(not ORBIT.exists(), reason="the reference data is not at ../shared/data")
def test_the_orbit_trace_reads_as_numpy_reads_it():
    step, agent, arrived = np.loadtxt(ORBIT, int, delimiter=",", skiprows=1).T
    assert (~link(ORBIT.read_bytes(), 6).trace)[step, agent].tolist() == (arrived == 1).tolist()
