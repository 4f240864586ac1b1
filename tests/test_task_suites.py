"""Several tasks as one experiment, their tables and their pictures."""

import csv
import json
import tomllib

import numpy as np
import pytest
from experiments import NAN, TABULAR, assert_same_result, made_up, train

import jaxrl
from jaxrl import InputError
from jaxrl.cli import train_flags
from jaxrl.cli.main import main
from jaxrl.envs import suites
from jaxrl.experiment import config_file
from jaxrl.experiment.suites import as_toml, references_for

REFERENCES = {"near": (0, 10), "far": (-200, -100)}


def made_up_suite(near, far, steps=200):
    results = {"near": made_up(near, env="Near"), "far": made_up(far, env="Far", steps=steps)}
    results["far"].curves["step"] *= steps // 200
    return jaxrl.Suite(results, {}).with_references(REFERENCES)


def test_scores_are_normalized_and_compared_task_by_task():
    old, new = made_up_suite([2, 4], [-100, 0]), made_up_suite([3, 10], [-150, -120])
    assert old.scores().tolist() == [[0.2, 0.4], [1, 2]]
    table = jaxrl.compare({"old": old, "new": new})
    expected = [[0.7, 0.9, 0.9, 0.35], [0.65, 0.65, 0.65, 0.35]]
    np.testing.assert_allclose(table[["iqm", "mean", "median", "optimality_gap"]], expected)
    assert table["p_better"][1] == (3 / 4 + 0) / 2
    assert "0.70 [" in old.summary()


def test_a_reference_is_never_invented():
    suite = jaxrl.Suite({"a": made_up([1, 2])}, {})
    with pytest.raises(InputError, match="no random and reference score for a"):
        suite.scores()
    assert "1.5" in suite.summary() and "no random and reference" in suite.summary()
    assert suites.shipped({"env": "CartPole-v1"})[:2] == (22.4, 500)
    assert suites.shipped({"env": "Breakout-MinAtar", "published_protocol": True}).score == 10
    others = [
        {"env_params": {"gravity": 1}},
        {"sweep": [{"env.gravity": 1}]},
        {"env": "Breakout-MinAtar"},
    ]
    assert not any(suites.shipped({"env": "CartPole-v1"} | other) for other in others)


def test_suites_that_measure_different_things_do_not_compare():
    suite = made_up_suite([1, 2], [3, 4])
    for message, other in {
        "different references": suite.with_references({"near": (0, 11)}),
        "different tasks": jaxrl.Suite({"near": suite.results["near"]}, suite.references),
        "only suites": suite.results["near"],
    }.items():
        with pytest.raises(InputError, match=message):
            jaxrl.compare({"a": suite, "b": other})


def test_pictures_show_normalized_scores_and_returns_never_share_an_axis(tmp_path):
    old, lost = made_up_suite([2, 4], [-100, 0], 400), made_up_suite([NAN, NAN], [-150, -120], 400)
    curves, profile, aggregates, better = jaxrl.plot(
        {"old": old, "$lost": lost}, tmp_path / "a.png"
    ).axes
    np.testing.assert_allclose(curves.lines[0].get_xydata()[[0, -1]], [[0.5, 0.85], [1, 0.7]])
    assert np.interp(0.7, *profile.lines[0].get_data()) == 0.5
    np.testing.assert_allclose(aggregates.lines[0].get_xdata(), [0.7, 0.9, 0.9, 0.35])
    assert better.lines[0].get_xdata().tolist() == [0]
    for figure in (old.plot(kind="tasks"), jaxrl.plot(old.results)):
        assert [axes.lines[0].get_ydata()[-1] for axes in figure.axes] == [3, -50]


def test_tables_keep_labels_as_text(tmp_path):
    label, suite = "=a_b | 50% <i>\\x\n[c](d)", made_up_suite([5, 5], [-150, -150])
    table = jaxrl.compare({label: suite})[["label", "iqm", "low", "high"]]
    for suffix in ("md", "tex", "csv"):
        jaxrl.save_table(table, tmp_path / f"t.{suffix}")
    last = {suffix: (tmp_path / f"t.{suffix}").read_text().splitlines() for suffix in ("md", "tex")}
    assert last["md"][2] == r"| =a_b \| 50% \<i\>\\x [c]\(d) | 0.500 [0.500, 0.500] |"
    assert last["tex"][4] == (
        r"=a\_b \textbar{} 50\% \textless{}i\textgreater{}\textbackslash{}x [c](d) & "
        r"0.500 [0.500, 0.500] \\"
    )
    with (tmp_path / "t.csv").open(newline="") as file:
        assert [*csv.reader(file)][1] == [f"'{label}", "0.5", "0.5", "0.5"]


CLIFFS = {
    f"../{n} steps": jaxrl.make_env("CliffWalking-textbook", {"max_steps_in_episode": n})
    for n in (20, 30)
}
GIVEN = dict.fromkeys(CLIFFS, (-500, -13))
OPTIONS = {name: x for name, x in TABULAR.items() if name != "env"}


def test_a_stopped_suite_resumes_and_its_config_file_repeats_it(tmp_path, capsys):
    def stop(now):
        raise ZeroDivisionError(now.part)

    out, again = tmp_path / "suite", tmp_path / "again"
    with pytest.raises(ZeroDivisionError, match="20 steps"):
        jaxrl.train_suite(CLIFFS, **OPTIONS, seeds=2, references=GIVEN, out=out, callback=stop)
    assert "Resume the suite" in jaxrl.load(out).summary()
    suite = jaxrl.resume(out, progress=False)
    for label, env in CLIFFS.items():
        assert_same_result(suite.results[label], train(TABULAR, env=env, seeds=2))
    assert main(["train", "--config", str(out / "config.toml"), "--out", str(again), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["aggregates"][0]["mean"] == suite.scores().mean()
    assert main(["compare", str(out), str(again), "--out", str(tmp_path / "t.md")]) == 0
    assert "0.500 [" in (tmp_path / "t.md").read_text()
    with pytest.raises(InputError, match="memory_gib"):
        jaxrl.resume(out, 300, memory_gib=-1)
    waves = next(out.glob("01-*/waves"))  # so that only the second task cannot go on
    waves.rename(tmp_path / "waves")
    with pytest.raises(InputError, match=r"30 steps: .* lost its checkpoints"):
        jaxrl.resume(out, 300)
    (tmp_path / "waves").rename(waves)
    assert [x.steps for x in jaxrl.load(out).results.values()] == [200, 200]
    with pytest.raises(ZeroDivisionError):
        jaxrl.resume(out, 300, progress=False, callback=stop)
    assert "Resume the suite" in jaxrl.load(out).summary()
    assert [x.steps for x in jaxrl.resume(out, progress=False).results.values()] == [300, 300]
    assert jaxrl.load(out).scores().shape == (2, 2)


def test_flags_override_a_tasks_own_keys_and_those_the_files(tmp_path):
    (file := tmp_path / "suite.toml").write_text(
        """algorithm = "dqn"
        steps = 2_000
        config = {gamma = 0.9, tau = 0.5}
        sweep = {epsilon_end = [0.1, 0.2]}
        suite.a = {env = "CartPole-v1", steps = 5_000, config = {gamma = 0.5}}
        suite.b = {env = "MountainCar-v0"}"""
    )

    def plans(*flags):
        return config_file.to_plans(train_flags.parse(["--config", str(file), *flags])[0])

    found = [
        (x.options.steps, x.config.gamma, x.config.tau, len(x.settings)) for x in plans().values()
    ]
    assert found == [(5_000, 0.5, 0.5, 2), (2_000, 0.9, 0.5, 2)]
    changed = plans("--gamma", "0.7", "--epsilon-end", "0.3")["a"]
    assert (changed.config.gamma, changed.settings) == (0.7, [{}])
    with pytest.raises(InputError, match="its own tasks"):
        plans("--suite", "classic")
    tasks = {label: config_file.from_plan(x) for label, x in plans().items()}
    saved = tomllib.loads(as_toml(tasks, references_for(plans(), {"b": (-200, -90)})))
    assert saved["references"] == {"b": [-200, -90, "your own"]}


@pytest.mark.parametrize(
    ("envs", "more", "message"),
    [
        ("clasic", {}, "Did you mean 'classic'"),
        (["CartPole-v1", "Pendulum-v1"], {}, "Pendulum-v1: This algorithm needs discrete"),
        (["CartPole-v1"] * 2, {}, "have one name"),
        (["CartPole-v1"], {"references": {"CartPole-v1": (5, 5)}}, "must be above"),
        (["CartPole-v1"], {"references": {"CartPole": (0, 5)}}, "Unknown task"),
    ],
)
def test_a_bad_suite_is_refused_before_anything_is_made(envs, more, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxrl.train_suite(envs, "dqn", out=tmp_path / "suite", **more)
    assert not (tmp_path / "suite").exists()


def test_a_config_files_suite_has_one_algorithm():
    tasks = {name: {"algorithm": name, "env": "CartPole-v1"} for name in ("dqn", "ppo")}
    with pytest.raises(InputError, match="one algorithm"):
        config_file.to_plans({"suite": tasks})
