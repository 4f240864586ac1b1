"""Results that are not one return: Dyna's paths and sample efficiency, and episodic idle time."""

import dataclasses

import jax
import numpy as np
from learning import FIRST_SEED

import jaxrl
from jaxrl import dqn, dyna_q

SEEDS = range(FIRST_SEED, FIRST_SEED + 16)


def four_rooms():
    """Expected episode lengths within the step limit, worked out exactly from the map."""
    env, params = jaxrl.make_env("FourRooms-misc")
    cells, goal = np.asarray(env.coords), np.asarray(env.goal_fixed)
    moved = cells[:, None] + np.asarray(env.directions)
    moved = np.where(
        np.asarray(env.env_map)[moved[..., 0], moved[..., 1], None], moved, cells[:, None]
    )
    successor = (moved[:, :, None] == cells).all(-1).argmax(-1)
    slip = params.fail_prob * 4 / 3  # the chance that a uniform action replaces the chosen one

    def expected_length(choose):
        left = np.zeros(len(cells))
        for _ in range(params.max_steps_in_episode):
            after = (1 - slip) * left[successor] + slip * left[successor].mean(1, keepdims=True)
            left = np.where((cells == goal).all(1), 0, 1 + choose(after))
        return left[(cells == np.asarray(env.pos_fixed)).all(1)].item()

    result = jaxrl.train((env, params), "dyna_q", seeds=SEEDS, progress=False)
    obs, lengths = np.hstack([cells, np.tile(goal, (len(cells), 1))]), []
    for run in result.runs["run"]:
        action = np.asarray(
            jax.jit(dyna_q.q_values)(result.state(run), obs, result.config())
        ).argmax(1)
        lengths.append(
            expected_length(lambda after, action=action: after[np.arange(len(after)), action])
        )
    best = expected_length(lambda after: after.min(1))
    print(f"dyna_q on FourRooms: {jaxrl.stats.iqm(lengths)} steps; the optimum is {best:.4g}")


def dyna_beside_dqn():
    tuned = jaxrl.preset("dyna", "CartPole-v1")
    same = dqn.Config(
        **{x.name: getattr(tuned.config, x.name) for x in dataclasses.fields(dqn.Config)}
    )
    for name, config in {"dyna": tuned.config, "dqn with its settings": same}.items():
        result = jaxrl.train(
            "CartPole-v1", config, tuned.steps, SEEDS, eval_every=2_000, progress=False
        )
        steps = result.steps_to(475, "eval_return")
        print(
            f"{name}: {np.isfinite(steps).sum()} of {len(steps)} seeds reach 475, "
            f"the median after {steps.median():,.0f} steps"
        )


def idle_time():
    for algorithm, env in [
        ("reinforce", "CartPole-v1"),
        ("cem", "CartPole-v1"),
        ("cem", "Acrobot-v1"),
    ]:
        curves = jaxrl.train(
            env, algorithm, seeds=4, eval_episodes=0, log_every=1_000, progress=False
        ).curves
        played = curves.groupby("run")["step"].diff().fillna(curves["step"])
        idle = 1 - played.sum() / (played / (1 - curves["idle_share"])).sum()
        print(f"{algorithm} on {env}: {idle:.0%} of environment steps were idle")


if __name__ == "__main__":
    four_rooms()
    dyna_beside_dqn()
    idle_time()
