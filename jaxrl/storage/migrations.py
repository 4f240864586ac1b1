"""How what format 1 stored becomes today's, so that its agents act as they did."""

import dataclasses
import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms.parts.configs import ReplayConfig
from jaxrl.core.spaces import Box, Discrete, Space, zeros
from jaxrl.envs import declared
from jaxrl.envs.task import Task
from jaxrl.errors import InputError
from jaxrl.loops.log import Log
from jaxrl.networks.normalization import MOST_MEAN
from jaxrl.networks.notation import CUSTOM
from jaxrl.presets import Preset
from jaxrl.replay.ring import Ring
from jaxrl.storage.arrays import Arrays
from jaxrl.xla import packing

_OPTIMIZER = "optimizer learning_rate decay_steps max_grad_norm"
_EPSILON = f"{_OPTIMIZER} epsilon_start epsilon_end epsilon_steps"
_POLICY = f"{_OPTIMIZER} initial_std learn_std critic_rate_scale"
_ROLLOUT = "rollout_length noise_period"
_A2C = f"""{_ROLLOUT} {_POLICY} normalize_obs normalize_rewards gae_lambda entropy_weight
    normalize_advantages"""
_REPLAY = f"""{_OPTIMIZER} batch_size buffer_size replay_ratio learning_starts n_step prioritized
    priority_exponent importance_start importance_steps tau"""
_DQN = f"""{_REPLAY} {_EPSILON} head loss atoms value_min value_max target target_period dueling
    noisy noise_scale"""
SAVED_SETTINGS = {  # besides num_envs, gamma, network and rescale_obs
    "a2c": _A2C,
    "cem": """population elite_fraction episodes_per_candidate shared_luck initial_std extra_std
        extra_generations""",
    "dqn": _DQN,
    "dyna": f"{_DQN} planning_steps horizon model_network model_rate_scale",
    "dyna_q": f"{_ROLLOUT} {_EPSILON} planning_steps model outcomes kappa",
    "ppo": f"{_A2C} epochs minibatches clip_range",
    "pqn": f"{_ROLLOUT} {_EPSILON} epochs minibatches td_lambda",
    "prediction": f"{_OPTIMIZER} method n_step batch_episodes policy true_values state_weights",
    "q_actor_critic": f"{_ROLLOUT} {_POLICY} td_lambda entropy_weight",
    "q_learning": f"{_ROLLOUT} {_EPSILON} double",
    "reinforce": f"{_POLICY} batch_episodes reward_to_go discount_weights baseline",
    "sac": f"{_REPLAY} initial_temperature target_entropy",
    "sarsa": f"{_ROLLOUT} {_EPSILON} n_step expected",
    "td3": f"{_REPLAY} exploration_std smoothing_std smoothing_clip policy_delay",
}


def with_later_settings(algorithm: str, settings: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A config file spelt out every setting. No preset may fill in those added since."""
    if algorithm not in SAVED_SETTINGS:
        return given
    if {"num_envs", "gamma", "network", "rescale_obs", *SAVED_SETTINGS[algorithm].split()} - {
        *given
    }:
        return given
    return {x.name: x.default for x in dataclasses.fields(settings)} | given


def stored_arrays(folder: Path) -> Arrays:
    """The arrays of an orbax folder, which are Zarr arrays in an OCDBT store."""
    import tensorstore  # slow to import

    with tempfile.TemporaryDirectory() as scratch:
        if "\\" in folder.as_posix():  # tensorstore would take it for a separator
            folder = shutil.copytree(folder, Path(scratch, "copy"))
        # The index above this one is missing wherever the path held a square bracket.
        base = {"driver": "file", "path": f"{folder}/ocdbt.process_0/"}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
        keys = (key.decode() for key in store.list().result())
        names = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
        specs = {name: {"driver": "zarr", "kvstore": (store / f"{name}/").spec()} for name in names}
        return {name: tensorstore.open(x).result().read().result() for name, x in specs.items()}


def with_joined_ring(saved: Arrays, memory: Any) -> Arrays:
    """Each field of a transition had its own array."""
    if not isinstance(memory, Ring):
        return saved

    def field(path: Any, kind: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", "_")
        if f"carry.memory.data.{name}" not in saved:
            raise InputError(f"This run was saved with another env or config: it lacks {name}.")
        return saved.pop(f"carry.memory.data.{name}").astype(kind.dtype, copy=False)

    table = packing.pack(jax.tree.map_with_path(field, jax.tree.unflatten(*memory.fields)), 2, np)
    return saved | {f"carry.memory.table.{dtype}": np.asarray(x) for dtype, x in table.items()}


def with_log_columns(saved: Arrays, curves: Iterable[str], log: Log) -> Arrays:
    """Fewer metrics were logged. Those added since have no value at the points so far."""
    old, columns = saved["log.sums"], list(curves)
    names = columns[columns.index("episode_length") + 1 : columns.index("eval_return")]
    unknown = np.where(old[:, :, :1, 3] > 0, np.float32(np.nan), np.zeros_like(old[..., 3]))
    metrics = [old[..., 4 + names.index(x)] if x in names else unknown for x in log.names]
    return saved | {"log.sums": np.stack([*np.moveaxis(old[..., :4], -1, 0), *metrics], -1)}


def with_todays_weights(saved: Arrays, wanted: dict[str, Any]) -> Arrays:
    """Optimizers had moments for every variable, and dense layers named Conv had no noise."""
    runs = len(next(iter(saved.values())))
    quiet = {x for x in wanted.keys() - saved.keys() if re.search(r"noise_scales\..*\bConv", x)}
    surplus = {
        x
        for x in saved.keys() - wanted.keys()
        if re.search(r"\.[mn]u\.(\d+\.)?+(?!params|noise)", x)
    }
    added = {name: np.zeros((runs, *wanted[name].shape), wanted[name].dtype) for name in quiet}
    return {name: x for name, x in saved.items() if name not in surplus} | added


def with_same_reward_scale(saved: Arrays) -> Arrays:
    """Rewards were divided by the root of the variance plus 1e-8, or by 1 if it was 0."""
    for name in [x for x in saved if x.endswith("normalizer.returns.variance")]:
        mean = name.removesuffix("variance") + "mean"
        saved[name] = np.where(saved[name] > 0, saved[name] + np.float32(1e-8), np.float32(1))
        most = MOST_MEAN * np.sqrt(saved[name])
        saved[mean] = np.clip(saved[mean], -most, most)
    return saved


def with_words_as_true(experiment: dict[str, Any]) -> dict[str, Any]:
    """Any text for a boolean meant true, as in `is_slippery=no` or `MLP(layer_norm=no)`."""

    def flag(found: re.Match[str]) -> str:
        return found[1] + ("true" if found[1].startswith('"') else "True")

    arguments = '"(?:is_slippery|use_minimal_action_set|use_visual_obs)": '
    pattern = rf'({arguments}|layer_norm=|bfloat16=)\\?"(?!none")[^"\\]+\\?"'
    return json.loads(re.sub(pattern, flag, json.dumps(experiment)))


def with_saved_range(config: Any, saved: dict[str, Any]) -> Any:
    """A config that is passed again may leave c51's range to a default that was -10 to 10."""
    config = config.config if isinstance(config, Preset) else config
    unset = [x for x in ("value_min", "value_max") if getattr(config, x, 0) is None and x in saved]
    return config.replace(**{name: saved[name] for name in unset}) if unset else config


def with_saved_name(experiment: dict[str, Any], saved: str) -> dict[str, Any]:
    """A task without a name went by that of its outer wrapper."""
    classes = experiment.get("env_arguments", {}).get("classes", [])
    return experiment | {"env": saved} if saved.removeprefix(CUSTOM) in classes else experiment


def with_whole_observations(config: Any) -> Any:
    """Replay shared no frames."""
    return config.replace(share_frames=False) if isinstance(config, ReplayConfig) else config


def with_spaces_as_read(task: Task) -> Task:
    """Bytes scaled by rank, `n` counted from 0, actions were floats, and masks mere inputs."""

    def read(space: Any) -> Space | None:
        if hasattr(space, "n"):
            return Discrete(int(space.n))
        return Box(space.low, space.high, space.shape, inward=0) if hasattr(space, "low") else None

    def scaled(space: Space) -> Space:
        if isinstance(space, Discrete):
            return space
        scale = 255 if space.dtype == np.uint8 and len(space.shape) >= 2 else 1
        return Box(space.low, space.high, space.shape, space.dtype, scale)

    emitted = jax.eval_shape(lambda: zeros(task.spec.obs))
    obs = declared.observation_space(task.env.observation_space(task.params), emitted, False, read)
    obs, space = jax.tree.map(scaled, obs), read(task.env.action_space(task.params))
    assert space is not None  # format 1 refused any other
    return task.replace(
        spec=dataclasses.replace(task.spec, obs=obs, action=space, obeys_mask=False)
    )
