"""Action masks, entries for the critic alone, and actions of several parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import LINEAR, linear, log_softmax, random_state
from memory_probes import CONTROLS, DOORS, VECTOR_DOORS
from probes import Clock, assert_close, assert_same, key

import jaxrl
from jaxrl import MLP, Box, Discrete, InputError, MultiDiscrete, Spec, a2c, dqn, ppo, sac
from jaxrl.core import masks

FLAGS = Box(0, 1, (3,), bool)
SPEC = Spec({"action_mask": FLAGS, "x": Box(-1, 1, (2,))}, Discrete(3))
OBS = {"action_mask": np.array([[1, 0, 1], [0, 0, 0]], bool), "x": np.float32([[1, 2], [3, 4]])}
INPUTS = np.c_[OBS["action_mask"], OBS["x"]]

WIDE = {"num_envs": 500, "network": MLP((16,)), "gamma": 0.8}
LEARNING = WIDE | {"learning_rate": 0.01, "decay_steps": 10**6}
REPLAY = LEARNING | {"replay_ratio": 0.002, "batch_size": 256, "target_period": 10, "loss": "mse"}
TABULAR = {"num_envs": 10, "gamma": 0.8, "learning_rate": 0.01, "decay_steps": 10**6}
SETTINGS = {
    "dqn": REPLAY | {"dueling": True},
    "rainbow": REPLAY
    | {
        "head": "c51",
        "atoms": 21,
        "value_min": -5,
        "value_max": 5,
        "noisy": True,
        "dueling": True,
        "batch_size": 128,
    },
    "dyna": REPLAY
    | {"planning_steps": 1, "horizon": 1, "model_network": MLP((16,)), "replay_ratio": 0.002},
    "pqn": LEARNING | {"td_lambda": 0, "rollout_length": 2, "epochs": 1},
    "q_learning": TABULAR | {"double": True},
    "sarsa": TABULAR | {"epsilon_end": 0.2, "expected": True},
    "dyna_q": TABULAR | {"planning_steps": 1, "kappa": 0},
    "ppo": LEARNING
    | {"rollout_length": 8, "epochs": 1, "entropy_weight": 0.01, "normalize_obs": True},
    "a2c": LEARNING | {"entropy_weight": 0.01, "rescale_obs": True},
    "q_actor_critic": LEARNING | {"rollout_length": 4},
    "reinforce": LEARNING | {"batch_episodes": 500, "normalize_obs": True},
    "cem": WIDE | {"population": 500},
    "prediction": {"num_envs": 500, "batch_episodes": 500},
}
# In room 1, 1 and 2 are legal or else 2 alone. SARSA's ε takes the worse of two once in ten.
NEXT_VALUES = dict.fromkeys(["dqn", "rainbow", "pqn", "q_learning", "dyna_q"], -2.5) | {
    "sarsa": -2.55
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.long
def test_no_illegal_action_in_a_million_steps(name):
    algorithm = getattr(jaxrl, "dqn" if name == "rainbow" else name)
    config, env = algorithm.Config(**SETTINGS[name]), VECTOR_DOORS if name == "dyna" else DOORS
    run = jaxrl.make_train(env.pair(max_steps_in_episode=3), config, 10**6, log_episodes=500_000)
    state, metrics = jaxrl.jit(run)(jaxrl.seed_key(0))
    assert metrics["episode_returns"].max() <= 0  # an illegal action would add 100
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    if name in NEXT_VALUES:
        obs = {"room": np.int32([0, 1]), "action_mask": np.array([[1, 0, 1], [0, 1, 1]], bool)}
        first = 0.8 * NEXT_VALUES[name]
        expected = [[first, -np.inf, 2 + first], [-np.inf, -2, -3]]
        np.testing.assert_allclose(
            jax.jit(algorithm.q_values)(state, obs, config), expected, atol=0.04
        )


def test_the_dueling_mean_is_over_legal_actions():
    config = dqn.Config(**LINEAR, dueling=True)
    state = random_state(dqn, SPEC, config)
    advantage, value = (linear(state.params[0], INPUTS, name) for name in ("q", "value"))
    expected = value + advantage - [[advantage[0, [0, 2]].mean()], [advantage[1].mean()]]
    expected[0, 1] = -np.inf
    assert_close(dqn.q_values(state, OBS, config), expected)


def test_log_probabilities_and_entropy_are_over_legal_actions():
    config = a2c.Config(**LINEAR)
    state = random_state(a2c, SPEC, config)
    policy, logits = a2c.distribution(state, OBS, config), linear(state.policy.params, INPUTS)
    each = log_softmax(logits[0, [0, 2]]), log_softmax(logits[1])
    assert_close(policy.log_prob(np.int32([2, 1])), np.array([x[1] for x in each]))
    assert_close(policy.entropy(), np.array([-(np.exp(x) * x).sum() for x in each]))


def test_the_parts_of_an_action_are_independent():
    parts = {"a": MultiDiscrete([2, 3]), "b": Box(-1, 1, (1,))}
    spec = Spec({"action_mask": {"a": Box(0, 1, (5,), bool)}, "x": Box(0, 1, (1,))}, parts)
    config, flags = a2c.Config(**LINEAR, learn_std=False), np.array([[1, 1, 1, 0, 1]], bool)
    state, obs = (
        random_state(a2c, spec, config),
        {"action_mask": {"a": flags}, "x": np.ones((1, 1))},
    )
    logits, mean = (
        linear(state.policy.params, np.c_[flags, [1]], x)[0] for x in ("out_0", "out_1")
    )
    each = log_softmax(logits[:2]), log_softmax(logits[[2, 4]])
    normal = -((0.5 - mean) ** 2) / 2 - np.log(2 * np.pi) / 2
    policy = a2c.distribution(state, obs, config)
    action = {"a": np.int32([[0, 2]]), "b": np.float32([[0.5]])}
    assert_close(policy.log_prob(action), each[0][0] + each[1][1] + normal)
    entropy = sum(-(np.exp(x) * x).sum() for x in each) + np.log(2 * np.pi * np.e) / 2
    assert_close(policy.entropy()[0], entropy)


@pytest.mark.parametrize("name", ["ppo", "reinforce", "q_actor_critic", "cem"])
@pytest.mark.long
def test_a_dict_of_actions_is_learned(name):
    own = {"learning_rate": 0.01, "critic_rate_scale": 3, "decay_steps": 100_000, "num_envs": 16}
    config = getattr(jaxrl, name).Config(network=MLP((32,)), **({} if name == "cem" else own))
    env = CONTROLS.pair(max_steps_in_episode=2)
    result = jaxrl.train(env, config, 100_000, greedy=True, progress=False)
    assert 4.8 < result.scores()[0] <= 5
    obs = {"x": np.ones(1), "action_mask": {"gears": np.array([1, 1, 1, 0, 1, 1, 1], bool)}}
    action = jax.jit(result.policy())(key(), obs)
    assert (action["gears"].tolist(), action["rest"][0].tolist()) == ([12, 2], [1, 0])


def test_combinations_obey_a_mask_of_each_part_or_of_all():
    space = MultiDiscrete([2, 3])
    apart = Spec({"action_mask": Box(0, 1, (5,), bool)}, space).combined()
    legal = masks.legal(apart, {"action_mask": np.array([[0, 1, 1, 0, 1]])})
    assert apart.applied(np.flatnonzero(legal)).tolist() == [[1, 0], [1, 2]]
    obs = {"action_mask": Box(0, 1, (2, 3), bool)}
    joint = Spec(obs, masks.fitting_actions(obs, space))
    legal = masks.legal(joint, {"action_mask": np.array([[[0, 1, 0], [0, 0, 1]]])})
    assert joint.applied(np.flatnonzero(legal)).tolist() == [[0, 1], [1, 2]]


SECRET = {"public": Box(-1, 1, (2,)), "secret": Box(-1, 1, (1,))}


@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "reinforce", "q_actor_critic", "cem"])
def test_the_actor_never_sees_privileged_entries(name):
    algorithm, spec = getattr(jaxrl, name), Spec(SECRET, Box(-9, 9, (1,)), privileged=("secret",))
    config = algorithm.Config(network=MLP(()))
    state, public = random_state(algorithm, spec, config), np.float32([[0.1, 0.2]])

    def act(**obs):
        return algorithm.act(key(), state, obs, config, greedy=True)[0]

    assert_same(act(public=public, secret=np.ones((1, 1))), act(public=public))
    assert act(public=-public) != act(public=public)


def test_the_critic_sees_them_and_an_exported_policy_does_without():
    env = Clock(lambda time: {"public": jnp.ones(2), "secret": jnp.float32(time)[None]})
    config = ppo.Config(critic_only="secret", network=jaxrl.Recurrent(MLP(()), 2), num_envs=4)
    result = jaxrl.train((env, None), config, 256, eval_episodes=0, progress=False)
    seen = ppo.first_memory(result.state(), config, 2).seeing(
        {"public": np.ones((2, 2)), "secret": np.float32([[0], [1]])}
    )
    assert np.ptp(jax.jit(ppo.value)(result.state(), seen, config)) > 0
    arguments = key(), {"public": np.ones(2, np.float32)}, result.first_memory()
    assert jax.export.export(jax.jit(result.policy()))(*arguments).call(*arguments)[0] in (0, 1, 2)


@pytest.mark.parametrize(
    ("algorithm", "spec", "changes", "message"),
    [
        (dqn, Spec({"action_mask": FLAGS}, Discrete(4)), {}, r"must have shape \[4\]"),
        (ppo, Spec({"action_mask": FLAGS}, (Discrete(3),) * 2), {}, "no discrete action in its"),
        (dqn, Spec(FLAGS, {"a": Discrete(3)}), {}, "several parts"),
        (sac, Spec(FLAGS, MultiDiscrete([2, 2])), {}, "needs continuous"),
        (ppo, SPEC, {"critic_only": ["y"]}, "Unknown entry"),
        (ppo, SPEC, {"critic_only": ["action_mask"]}, "must leave the actor"),
        (ppo, Spec(FLAGS, Discrete(2)), {"critic_only": ["x"]}, "dict observation"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, spec, changes, message):
    with pytest.raises(InputError, match=message):
        algorithm.init(key(), spec, algorithm.Config(**changes))
