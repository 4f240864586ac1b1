"""Tasks from Sutton and Barto's "Reinforcement Learning: An Introduction", second edition."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl.core.spec import States

Outcome = tuple[Any, Any, Any]  # next position, reward, terminated


@struct.dataclass
class EnvState(environment.EnvState):
    position: jax.Array
    clock: jax.Array  # steps over all episodes, which is what changes a maze


@struct.dataclass
class EnvParams(environment.EnvParams):
    max_steps_in_episode: int = 2_000


@struct.dataclass
class MazeParams(EnvParams):
    max_steps_in_episode: int = 20_000  # a first, random episode can take thousands of steps
    change_at: int = 0


class Textbook(environment.Environment):
    """A finite task whose observation is its position. Subclasses define `move`."""

    size: int
    start: int
    actions: int

    def move(self, key: jax.Array, state: EnvState, action: jax.Array, params: Any) -> Outcome:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f"{type(self).__name__}-textbook"

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    @property
    def num_actions(self) -> int:
        return self.actions

    def action_space(self, params: Any = None) -> spaces.Space:
        return spaces.Discrete(self.actions)

    def observation_space(self, params: Any) -> spaces.Space:
        return spaces.Discrete(self.size)

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        return state.position

    def reset_env(self, key: jax.Array, params: Any) -> tuple[jax.Array, EnvState]:
        state = EnvState(time=jnp.int32(0), position=jnp.int32(self.start), clock=jnp.int32(0))
        return self.get_obs(state), state

    def step_env(self, key: jax.Array, state: EnvState, action: Any, params: Any) -> Any:
        position, reward, terminated = self.move(key, state, jnp.int32(action), params)
        state = EnvState(time=state.time + 1, position=jnp.int32(position), clock=state.clock + 1)
        return self.get_obs(state), state, jnp.float32(reward), terminated, {}

    def step(self, key: jax.Array, state: EnvState, action: Any, params: Any = None) -> Any:
        obs, new_state, *rest = super().step(key, state, action, params)
        return obs, self.fast_forward(new_state, state.clock + 1), *rest

    def fast_forward(self, state: EnvState, clock: Any) -> EnvState:
        """`state` in the world as it is after `clock` steps. Evaluation calls this."""
        return state.replace(clock=jnp.int32(clock))


class Grid(Textbook):
    """Moves go up, right, down or left. In a layout, # is a wall and C a cliff."""

    layout: tuple[str, ...]
    changed_layout: tuple[str, ...] | None = None
    change_at = 0
    step_reward, goal_reward = 0.0, 1.0
    actions = 4

    def __init__(self) -> None:
        super().__init__()
        self.cells = np.array(
            [[*map(list, x)] for x in (self.layout, self.changed_layout or self.layout)]
        )
        self.size, self.start = self.cells[0].size, int(np.argmax(self.cells[0] == "S"))
        tables = map(np.array, zip(*map(self._tabulate, self.cells), strict=True))
        self._next, self._reward, self._terminal = tables

    @property
    def default_params(self) -> MazeParams:
        return MazeParams(change_at=self.change_at)

    def move(self, key: jax.Array, state: EnvState, action: jax.Array, params: Any) -> Outcome:
        entry = (jnp.int32(state.clock >= params.change_at), state.position, action)
        return (
            jnp.array(self._next)[entry],
            jnp.array(self._reward)[entry],
            jnp.array(self._terminal)[entry],
        )

    def render(self, state: EnvState, params: MazeParams) -> tuple[Any, Any]:
        cells = self.cells[int(state.clock >= params.change_at)]
        import matplotlib.pyplot as plt  # slow to import

        figure, axes = plt.subplots(figsize=np.array(cells.shape[::-1]) / 2, layout="constrained")
        axes.imshow(np.isin(cells, ["#", "C"]) + 0.3 * (cells == "G"), cmap="Greys", vmin=0, vmax=1)
        axes.plot(*divmod(int(state.position), cells.shape[1])[::-1], "o", markersize=18)
        axes.set(xticks=[], yticks=[])
        return figure, axes

    def _tabulate(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outcome of every action in every cell."""
        here = np.arange(cells.size)[:, None]
        rows, columns = np.divmod(here, cells.shape[1])
        there = (rows + np.array([-1, 0, 1, 0]), columns + np.array([0, 1, 0, -1]))
        target = np.ravel_multi_index(there, cells.shape, mode="clip")
        kind = cells.ravel()[target]
        position = np.select([kind == "#", kind == "C"], [here, self.start], target)
        reward = np.select([kind == "G", kind == "C"], [self.goal_reward, -100.0], self.step_reward)
        return position, reward, kind == "G"


class DynaMaze(Grid):
    """Figure 8.2."""

    layout = (".......#G", "..#....#.", "S.#....#.", "..#......", ".....#...", ".........")


class BlockingMaze(Grid):
    """Figure 8.4: after `change_at` steps the short path closes and a long one opens."""

    layout = ("........G", ".........", ".........", "########.", ".........", "...S.....")
    changed_layout = (*layout[:3], ".########", *layout[4:])
    change_at = 1_000


class ShortcutMaze(Grid):
    """Figure 8.5: after `change_at` steps a shorter path opens."""

    layout = ("........G", ".........", ".........", ".########", ".........", "...S.....")
    changed_layout = (*layout[:3], ".#######.", *layout[4:])
    change_at = 3_000


class CliffWalking(Grid):
    """Example 6.6: each step costs 1, and the cliff costs 100 and leads back to the start."""

    layout = ("............", "............", "............", "SCCCCCCCCCCG")
    step_reward = goal_reward = -1.0


class RandomWalk(Textbook):
    """Example 9.1: jump up to 100 states either way, for -1 off the left and 1 off the right."""

    size, start, actions = 1_000, 499, 1
    reach = 100

    def move(self, key: jax.Array, state: EnvState, action: jax.Array, params: Any) -> Outcome:
        jump = jax.random.randint(key, (), -self.reach, self.reach)
        position = state.position + jump + (jump >= 0)
        reward = jnp.float32(position >= self.size) - (position < 0)
        return jnp.clip(position, 0, self.size - 1), reward, reward != 0

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """The true value of each state, and the share of time spent in each."""
        states = np.arange(self.size)
        distance = np.abs(states[:, None] - states)
        staying = np.eye(self.size) - ((distance > 0) & (distance <= self.reach)) / (2 * self.reach)
        off_left = np.maximum(self.reach - states, 0) / (2 * self.reach)
        visits = np.linalg.solve(staying.T, states == self.start)
        return np.linalg.solve(staying, off_left[::-1] - off_left), visits / visits.sum()


class ShortCorridor(Textbook):
    """Example 13.1: three states that look alike. Left (0) and right (1) swap in the second."""

    size, start, actions = 4, 0, 2

    @property
    def default_params(self) -> EnvParams:
        return EnvParams(max_steps_in_episode=1_000)

    def observation_space(self, params: Any) -> spaces.Space:
        return spaces.Box(0, 0, (1,))

    def get_obs(self, state: EnvState, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.zeros(1)

    def move(self, key: jax.Array, state: EnvState, action: jax.Array, params: Any) -> Outcome:
        goes_right = (action == 1) != (state.position == 1)
        position = jnp.maximum(state.position + jnp.where(goes_right, 1, -1), 0)
        return position, -1.0, position == 3


class MaximizationBias(Textbook):
    """Example 6.7. In A, right (1) ends at 0, and left (0) leads to B's ten actions of N(-0.1, 1).

    The classic value methods see two actions in A. For others, all even ones go left.
    """

    size, start, actions = 2, 0, 10
    states = States(2, jnp.asarray, action_counts=(2, 10))

    def move(self, key: jax.Array, state: EnvState, action: jax.Array, params: Any) -> Outcome:
        in_b = state.position == 1
        reward = jnp.where(in_b, jax.random.normal(key) - 0.1, 0.0)
        return 1, reward, in_b | (action % 2 == 1)


TASKS = {
    f"{task.__name__}-textbook": task
    for task in (
        DynaMaze,
        BlockingMaze,
        ShortcutMaze,
        CliffWalking,
        RandomWalk,
        ShortCorridor,
        MaximizationBias,
    )
}
