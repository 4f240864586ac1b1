"""Folders that a release stored open whole, act as they did, and resume."""

import json
import runpy
import shutil
import warnings
from pathlib import Path

import pytest
from probes import assert_close

import jaxrl
from jaxrl.experiment import config_file
from jaxrl.storage import migrations

DATA = Path(__file__).parent / "data"
STORING = runpy.run_path(DATA / "store_folders.py")
behaviour = STORING["behaviour"]
NAMES = ["dqn", "c51", "ppo", "sac", "cem"]


def recorded(name):
    return json.loads((DATA / "0.2.0" / f"{name}.json").read_text())


def test_a_stored_config_file_takes_nothing_from_todays_presets():
    saved = config_file.read(DATA / "0.2.0/sac-finished/config.toml")
    saved |= {"env": "Reacher-misc", "env_params": {}}
    config = config_file.to_plan(saved).config
    assert (config.head, config.normalize_obs, config.policy_delay) == ("scalar", False, 1)
    assert config.weight_decay is config.noise_period is config.critic_network is None
    del saved["config"]["tau"]  # now it is anyone's file, which the preset completes
    assert config_file.to_plan(saved).config.head == "c51"


@pytest.mark.parametrize("stage", ["finished", "half"])
@pytest.mark.parametrize("name", NAMES)
def test_agents_act_and_value_as_they_did(name, stage):
    result = jaxrl.load(DATA / "0.2.0" / f"{name}-{stage}")
    assert result.unfinished == (2 if stage == "half" else 0)
    assert_close(behaviour(result), recorded(f"{name}-{stage}"))


@pytest.mark.parametrize("name", STORING["ODD_ENVS"])
@pytest.mark.long
def test_agents_keep_the_reading_of_spaces_and_rewards_that_they_learned_with(name, tmp_path):
    code = {"env": STORING["ODD_ENVS"][name], "config": STORING["ODD_CONFIG"]}
    out = shutil.copytree(DATA / "0.2.0" / name, tmp_path / "run")
    assert_close(behaviour(jaxrl.load(out, **code)), recorded(name), 1e-6)
    with pytest.warns(match="was trained with"):
        jaxrl.resume(out, 80, progress=False, **code)
    assert jaxrl.load(out, **code).setup().task.spec.obs.scale == 255


@pytest.mark.parametrize("name", ["dqn[64,64]", "a\\b"])
def test_a_folder_opens_under_any_name_even_if_a_bracket_cost_it_its_index(name, tmp_path):
    out = shutil.copytree(DATA / "0.2.0/sac-finished", tmp_path / name)
    (agents,) = out.glob("waves/*/*/agents")
    expected = migrations.stored_arrays(agents)
    (agents / "manifest.ocdbt").unlink()
    assert_close(migrations.stored_arrays(agents), expected, 0)
    assert expected["updates"].tolist() == [76, 76]


def test_a_stored_word_for_a_boolean_stays_true():
    saved = {"env_arguments": {"is_slippery": "no", "map_name": "4x4"}}
    saved["config"] = {"network": 'MLP(activation="relu", layer_norm="no", bfloat16=False)'}
    assert migrations.with_words_as_true(saved) == {
        "env_arguments": {"is_slippery": True, "map_name": "4x4"},
        "config": {"network": 'MLP(activation="relu", layer_norm=True, bfloat16=False)'},
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_stopped_run_ends_where_the_release_ended(name, tmp_path):
    out = shutil.copytree(DATA / "0.2.0" / f"{name}-half", tmp_path / "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was trained with")
        jaxrl.resume(out, progress=False)
    new, old = jaxrl.load(out), jaxrl.load(DATA / "0.2.0" / f"{name}-finished")
    tolerance = 1e-2 if name == "sac" else 1e-3  # whose tiny actor magnifies any rounding
    assert_close(behaviour(new), recorded(f"{name}-finished"), tolerance)
    assert_close(new.curves[old.curves.columns].to_numpy(), old.curves.to_numpy(), tolerance)
    if name == "dqn":  # which the release did not log
        assert new.curves["gradient_norm"].isna().tolist() == [True, True, False, False] * 2
