"""Tabular and tile-coded methods in NumPy, vectorized over seeds, with a process for each core."""

import functools
import multiprocessing
import time

import numpy as np
from contenders import workloads as w
from contenders.plain_numpy import (
    CAR_LOW,
    CAR_RANGE,
    CAR_TIME_LIMIT,
    MAZE,
    MAZE_START,
    MOVES,
    maze_step,
)
from contenders.timing import CORES, Counts, Prepared

NOTES: dict[str, str] = {}


def epsilon_greedy(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """`values` is `[actions, seeds]`, since NumPy is slow to reduce a short last axis."""
    noise = rng.random((1 + len(values), values.shape[1]), np.float32)
    return ((noise[1:] + 1) * ((noise[0] < w.EPSILON) | (values == values.max(0)))).argmax(0)


def dyna_q(seeds: int, steps: int, planning_steps: int, seed: int) -> Counts:
    """With no planning steps this is Q-learning, and keeps no model."""
    rng, shape, actions = np.random.default_rng(seed), (len(MAZE), len(MAZE[0])), len(MOVES)
    cells, start = np.prod(shape), np.ravel_multi_index(MAZE_START, shape)
    moves = [[maze_step(cell, a) for cell in np.ndindex(shape)] for a in range(actions)]
    ends = np.array([[np.ravel_multi_index(x[1], shape) for x in each] for each in moves])
    goals = np.array([[x[2] for x in each] for each in moves])

    # A column is one seed's cell. Each seed lists the cells it has seen, and their tried actions.
    q, first = np.zeros((actions, seeds * cells), np.float32), np.arange(seeds) * cells
    model_end, model_goal = np.zeros(q.size, int), np.zeros(q.size, bool)
    is_tried, tried = np.zeros(q.size, bool), np.zeros(q.size, int)
    tried_count, seen, seen_count = *np.zeros((2, seeds * cells), int), np.zeros(seeds, int)
    flat, width, cell = q.reshape(-1), q.shape[1], np.full(seeds, start)

    def learn(pair: np.ndarray, end: np.ndarray, at_goal: np.ndarray) -> None:
        target = np.where(at_goal, 1, w.GAMMA * q.take(end, 1).max(0))
        flat[pair] += w.STEP_SIZE * (target - flat[pair])

    for _ in range(steps):
        column = first + cell
        action = epsilon_greedy(rng, q.take(column, 1))
        end, at_goal, pair = ends[action, cell], goals[action, cell], action * width + column
        learn(pair, first + end, at_goal)
        cell = np.where(at_goal, start, end)
        if not planning_steps:
            continue
        model_end[pair], model_goal[pair] = first + end, at_goal
        new = np.flatnonzero(tried_count[column] == 0)
        seen[first[new] + seen_count[new]] = column[new]
        seen_count[new] += 1
        new = np.flatnonzero(~is_tried[pair])
        tried[tried_count[column[new]] * width + column[new]] = pair[new]
        tried_count[column[new]] += 1
        is_tried[pair] = True
        draws = rng.random((2, planning_steps, seeds))
        columns = seen[first + (draws[0] * seen_count).astype(int)]
        pairs = tried[(draws[1] * tried_count[columns]).astype(int) * width + columns]
        for imagined in zip(pairs, model_end[pairs], model_goal[pairs], strict=True):
            learn(*imagined)
    assert q.max() > 0, "no seed found the goal"
    return Counts(q.size // seeds, steps * (1 + planning_steps))


def sarsa(seeds: int, steps: int, planning_steps: int, seed: int) -> Counts:
    rng, side, tilings = np.random.default_rng(seed), w.TILES + 1, np.arange(w.TILINGS)
    offsets = (np.outer((1, 3), tilings) % w.TILINGS / w.TILINGS)[..., None]
    first = (np.arange(seeds) * w.TILINGS + tilings[:, None]) * side**2
    weights = np.zeros((3, seeds * w.TILINGS * side**2), np.float32)
    flat, each = weights.reshape(-1), np.arange(seeds)

    def look(car: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The active tiles, the actions chosen there, and their values."""
        unit = (car - CAR_LOW[:, None]) / CAR_RANGE[:, None]
        x, y = (unit[:, None] * w.TILES + offsets).astype(int)
        tiles = rows + x + side * y
        values = weights.take(tiles, 1).sum(1)
        action = epsilon_greedy(rng, values)
        return tiles, action, values[action, each[: len(action)]]

    def fresh(count: int) -> np.ndarray:
        return np.stack([rng.uniform(-0.6, -0.4, count), np.zeros(count)])

    car, age = fresh(seeds), np.zeros(seeds, int)
    tiles, action, _ = look(car, first)
    for _ in range(steps):
        velocity = (car[1] + 0.001 * (action - 1) - 0.0025 * np.cos(3 * car[0])).clip(-0.07, 0.07)
        position = (car[0] + velocity).clip(-1.2, 0.6)
        car = np.stack([position, np.where((position == -1.2) & (velocity < 0), 0, velocity)])
        at_goal, taken, age = position >= 0.5, action * weights.shape[1] + tiles, age + 1
        tiles, action, next_value = look(car, first)
        error = -1 + w.GAMMA * next_value * ~at_goal - flat[taken].sum(0)
        flat[taken] += w.STEP_SIZE / w.TILINGS * error
        if len(ended := np.flatnonzero(at_goal | (age == CAR_TIME_LIMIT))):
            car[:, ended], age[ended] = fresh(len(ended)), 0
            tiles[:, ended], action[ended], _ = look(car[:, ended], first[:, ended])
    return Counts(weights.size // seeds, steps)


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    train = sarsa if work.algorithm == "sarsa" else dyna_q
    share = functools.partial(train, -(-seeds // CORES), steps, work.planning_steps)
    pool = multiprocessing.get_context("spawn").Pool(CORES)

    def run() -> tuple[float, Counts]:
        began = time.perf_counter()
        counts = pool.map(share, range(CORES), 1)[0]
        return time.perf_counter() - began, counts

    return Prepared(0.0, run)
