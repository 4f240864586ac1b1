"""Tasks that need memory, a mask or an action of several parts, whose right answers are known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params:
    max_steps_in_episode: int = 50


class Probe(environment.Environment):
    @property
    def default_params(self):
        return Params()

    def observation_space(self, params):
        return None

    def pair(self, **changes):
        return self, Params(**changes)


@struct.dataclass
class CueState:
    time: jax.Array
    cue: jax.Array
    delay: jax.Array


class Cue(Probe):
    """Shows `[±1, 0]`, then zeros, and after 1 to 4 steps `[0, 1]`. The cue's action then pays."""

    def reset_env(self, key, params):
        cue, delay = jax.random.randint(key, (2,), jnp.array([0, 1]), jnp.array([2, 5]))
        return jnp.float32([2 * cue - 1, 0]), CueState(jnp.int32(0), cue, delay)

    def step_env(self, key, state, action, params):
        is_asked, state = state.time == state.delay, state.replace(time=state.time + 1)
        obs = jnp.float32([0, state.time == state.delay])
        return obs, state, jnp.float32(is_asked & (action == state.cue)), is_asked, {}

    def action_space(self, params):
        return spaces.Discrete(2)


@struct.dataclass
class DoorsState:
    time: jax.Array
    room: jax.Array
    mask: jax.Array


class Doors(Probe):
    """Two rooms, then an end with no legal action. An illegal action pays 100, to tempt.

    Otherwise action a pays `a` in room 0 and `-1 - a` in room 1. Room 0 allows actions 0 and 2. A
    coin decides whether room 1 allows 1 and 2, or 2 alone. So `Q(0, a) = a - 2.5 gamma`.
    """

    def __init__(self, as_vector=False):
        self.as_vector = as_vector

    def reset_env(self, key, params):
        state = DoorsState(jnp.int32(0), jnp.int32(0), jnp.array([True, False, True]))
        return self.get_obs(state), state

    def get_obs(self, state):
        room = jax.nn.one_hot(state.room, 3) if self.as_vector else state.room
        return {"room": room, "action_mask": state.mask}

    def step_env(self, key, state, action, params):
        is_illegal, ends = ~state.mask[action], state.room == 1
        reward = jnp.where(is_illegal, 100.0, jnp.where(ends, -1 - action, action))
        mask = jnp.array([False, jax.random.bernoulli(key), True]) & ~ends
        state = DoorsState(state.time + 1, state.room + 1, mask)
        return self.get_obs(state), state, reward, ends, {}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Dict({"room": spaces.Discrete(3), "action_mask": spaces.Box(0, 1, (3,))})


class Controls(Probe):
    """One step. It pays 1 for each part that is right, and 100 for a forbidden gear."""

    def reset_env(self, key, params):
        mask = {"gears": jnp.array([1, 1, 1, 0, 1, 1, 1], bool)}
        return {"x": jnp.ones(1), "action_mask": mask}, environment.EnvState(jnp.int32(0))

    def step_env(self, key, state, action, params):
        (switches, turn), gears = action["rest"], action["gears"]
        assert (gears.shape, switches.dtype, turn.shape) == ((2,), np.int8, (1,))
        right = (gears == jnp.array([12, 2])).sum() + (switches == jnp.array([1, 0])).sum()
        reward = right + (turn[0] - 2) / 4 + 100 * (gears[1] == 0)
        return *self.reset_env(key, params), reward, True, {}

    def action_space(self, params):
        of = gymnasium.spaces
        rest = of.Tuple([of.MultiBinary(2), of.Box(2, 6, (1,))])
        return of.Dict(gears=of.MultiDiscrete([3, 4], start=[10, 0]), rest=rest)


CUE, DOORS, VECTOR_DOORS, CONTROLS = Cue(), Doors(), Doors(as_vector=True), Controls()
