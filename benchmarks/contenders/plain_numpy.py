"""Tabular and tile-coded methods as ordinary NumPy loops, one seed after another on one core."""

import math
import time

import numpy as np
from contenders import workloads as w
from contenders.timing import Counts, Prepared

TIMED_SEEDS = 3
NOTES = dict.fromkeys(
    ("dyna_q", "q_learning", "sarsa"),
    f"one CPU core and float64, timed on {TIMED_SEEDS} seeds and scaled to the rest",
)

MAZE = (".......#G", "..#....#.", "S.#....#.", "..#......", ".....#...", ".........")
MAZE_START, MOVES = (2, 0), ((-1, 0), (0, 1), (1, 0), (0, -1))
CAR_LOW, CAR_RANGE, CAR_TIME_LIMIT = np.array([-1.2, -0.07]), np.array([1.8, 0.14]), 200


def epsilon_greedy(rng: np.random.Generator, values: np.ndarray) -> int:
    if rng.random() < w.EPSILON:
        return int(rng.integers(len(values)))
    best = np.flatnonzero(values == values.max())
    return int(best[rng.integers(len(best))] if len(best) > 1 else best[0])


def maze_step(cell: tuple[int, int], action: int) -> tuple[float, tuple[int, int], bool]:
    row, column = cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
    if not (0 <= row < len(MAZE) and 0 <= column < len(MAZE[0])) or MAZE[row][column] == "#":
        return 0.0, cell, False
    at_goal = MAZE[row][column] == "G"
    return float(at_goal), (row, column), at_goal


def dyna_q(rng: np.random.Generator, steps: int, planning_steps: int) -> tuple[np.ndarray, int]:
    """With no planning steps this is Q-learning, and keeps no model."""
    q, cell, updates = np.zeros((len(MAZE), len(MAZE[0]), len(MOVES))), MAZE_START, 0
    model, seen = {}, []
    for _ in range(steps):
        action = epsilon_greedy(rng, q[cell])
        outcome = maze_step(cell, action)
        samples = [(cell, action, outcome)]
        if planning_steps:
            if cell not in model:
                seen.append(cell)
            model.setdefault(cell, {})[action] = outcome
            for first, second in rng.random((planning_steps, 2)).tolist():
                start = seen[int(first * len(seen))]
                tried = list(model[start].items())
                samples.append((start, *tried[int(second * len(tried))]))
        for start, action, (reward, end, terminated) in samples:
            target = reward if terminated else reward + w.GAMMA * q[end].max()
            q[*start, action] += w.STEP_SIZE * (target - q[*start, action])
        updates += len(samples)
        cell = MAZE_START if outcome[2] else outcome[1]
    return q, updates


def car_step(position: float, velocity: float, action: int) -> tuple[float, float]:
    velocity += 0.001 * (action - 1) - 0.0025 * math.cos(3 * position)
    velocity = min(max(velocity, -0.07), 0.07)
    position = min(max(position + velocity, -1.2), 0.6)
    return position, max(velocity, 0.0) if position == -1.2 else velocity


def sarsa(rng: np.random.Generator, steps: int, planning_steps: int) -> tuple[np.ndarray, int]:
    side, tilings = w.TILES + 1, np.arange(w.TILINGS)
    offsets = np.outer(tilings, (1, 3)) % w.TILINGS / w.TILINGS
    weights, updates = np.zeros((w.TILINGS * side**2, 3)), 0
    first_rows, strides = tilings * side**2, np.array([1, side])

    def look(car: tuple[float, float]) -> tuple[np.ndarray, int, float]:
        """The active tiles, the action chosen there, and its value."""
        tiles = first_rows + ((car - CAR_LOW) / CAR_RANGE * w.TILES + offsets).astype(int) @ strides
        values = weights[tiles].sum(0)
        action = epsilon_greedy(rng, values)
        return tiles, action, values[action]

    while updates < steps:
        car = (rng.uniform(-0.6, -0.4), 0.0)
        tiles, action, _ = look(car)
        for _ in range(min(CAR_TIME_LIMIT, steps - updates)):
            car = car_step(*car, action)
            at_goal = car[0] >= 0.5
            next_tiles, next_action, next_value = look(car)
            error = -1 + w.GAMMA * next_value * (not at_goal) - weights[tiles, action].sum()
            weights[tiles, action] += w.STEP_SIZE / w.TILINGS * error
            tiles, action, updates = next_tiles, next_action, updates + 1
            if at_goal:
                break
    return weights, updates


def prepare(work: w.Workload, steps: int, seeds: int) -> Prepared:
    train, timed = sarsa if work.algorithm == "sarsa" else dyna_q, min(seeds, TIMED_SEEDS)

    def run() -> tuple[float, Counts]:
        began = time.perf_counter()
        for seed in range(timed):
            weights, updates = train(np.random.default_rng(seed), steps, work.planning_steps)
        return (time.perf_counter() - began) * seeds / timed, Counts(weights.size, updates)

    return Prepared(0.0, run)
