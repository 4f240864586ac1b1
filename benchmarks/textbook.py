"""Sutton and Barto's experiments (second edition), at the book's settings and numbers of runs.

    python benchmarks/textbook.py [words in an experiment's name] [--figures FOLDER]

Prints what the book leads one to expect beside what is measured, and draws the figures.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxrl
from jaxrl import dyna_q, prediction, q_learning, reinforce, sarsa

EPSILON = {"epsilon_start": 0.1, "epsilon_end": 0.1}


class Finding(NamedTuple):
    what: str
    expected: str
    measured: str
    agrees: bool


def near(what, expected, measured, tolerance):
    return Finding(what, f"{expected:g}", f"{measured:.4g}", abs(measured - expected) <= tolerance)


def ordered(what, **values):
    """The book expects these values to rise from the first to the last."""
    measured = " < ".join(f"{value:.4g}" for value in values.values())
    return Finding(
        what, " < ".join(values), measured, bool(np.all(np.diff([*values.values()]) > 0))
    )


def train(env, config, steps, runs, episodes=0, **options):
    options = {"eval_episodes": 0, "log_every": steps, "progress": False} | options
    return jaxrl.train(env, config, steps, runs, log_episodes=episodes, **options)


def per_episode(result, column):
    """`[settings, runs, episodes]`. Every run must have finished all the recorded episodes."""
    table = result.episodes.pivot(index="run", columns="episode", values=column)
    assert table.shape == (len(result.runs), result.experiment["log_episodes"]), "too few steps"
    assert not table.isna().any(axis=None), "too few steps"
    return table.to_numpy().reshape(len(result.settings()), -1, table.shape[1])


def greedy_path_lengths(result, env):
    """The median length, over runs, of the path that the final greedy policy takes."""
    states = jax.tree.map(lambda *x: jnp.stack(x), *map(result.state, result.runs["run"]))
    env, params = jaxrl.make_env(env)

    def walk(state):
        def step(so_far, key):
            obs, env_state = so_far
            action = q_learning.act(key, state, obs[None], result.config(), greedy=True)[0][0]
            obs, env_state, _, terminated, *_ = env.step(key, env_state, action, params)
            return (obs, env_state), terminated

        keys = jax.random.split(jax.random.key(0), 100)
        ended = jax.lax.scan(step, env.reset(keys[0], params), keys)[1]
        return jnp.where(ended.any(), ended.argmax() + 1, 100)

    return np.asarray(jax.jit(jax.vmap(walk))(states))


def lines(axes, curves, x=None, **labels):
    for label, curve in curves.items():
        axes.plot(np.arange(1, len(curve) + 1) if x is None else x, curve, label=label, lw=1.3)
    axes.set(**labels)
    axes.legend(fontsize="small")


def maximization_bias(figure, runs=10_000):
    config = q_learning.Config(learning_rate=0.1, gamma=1, **EPSILON)
    result = train(
        "MaximizationBias-textbook", config, 600, runs, 300, sweep={"double": [False, True]}
    )
    single, double = 100 * (per_episode(result, "length") == 2).mean(1)
    axes = figure.subplots()
    axes.axhline(5, color="grey", ls="--", label="optimal")
    curves = {"Q-learning": single, "Double Q-learning": double}
    lines(
        axes,
        curves,
        xlabel="episode",
        ylabel="% left from A",
        title="Maximization bias (figure 6.5)",
    )
    return [
        near("Q-learning, most % left", 94, single.max(), 4),
        near("Q-learning, % left at episode 300", 13, single[-10:].mean(), 3),
        near("Double Q-learning, % left at the end", 7, double[-10:].mean(), 2),
    ]


def cliff_walking(figure, runs=100):
    settings = {"learning_rate": 0.5, "gamma": 1, **EPSILON}
    env = "CliffWalking-textbook"
    on_policy, off_policy = (
        train(env, x.Config(**settings), 20_000, runs, 500) for x in (sarsa, q_learning)
    )
    safe, bold = (per_episode(result, "return")[0].mean(0) for result in (on_policy, off_policy))
    labels = {"xlabel": "episode", "ylabel": "return", "title": "Cliff walking (example 6.6)"}
    lines(figure.subplots(), {"SARSA": safe, "Q-learning": bold}, ylim=(-100, 0), **labels)
    return [
        ordered("online return", Q_learning=bold[-100:].mean(), SARSA=safe[-100:].mean()),
        near("Q-learning's greedy path", 13, np.median(greedy_path_lengths(off_policy, env)), 0),
    ]


def dyna_maze(figure, runs=30):
    curves, findings = {}, []
    for n, episodes, tolerance in (0, 25, 7), (5, 5, 2), (50, 3, 1):
        config = dyna_q.Config(planning_steps=n, learning_rate=0.1, gamma=0.95, **EPSILON)
        result = train("DynaMaze-textbook", config, 20_000, runs, 50)
        lengths = curves[f"{n} planning steps"] = per_episode(result, "length")[0].mean(0)
        findings.append(
            near(
                f"n = {n}: first episode under 25 steps",
                episodes,
                np.argmax(lengths < 25) + 1,
                tolerance,
            )
        )
    labels = {"xlabel": "episode", "ylabel": "steps", "title": "Dyna maze (figure 8.2)"}
    lines(
        figure.subplots(),
        {k: x[1:] for k, x in curves.items()},
        np.arange(2, 51),
        ylim=(0, 800),
        **labels,
    )
    return [
        *findings,
        near("n = 50: steps in late episodes", 17, lengths[-20:].mean(), 1.5),
        near(
            "n = 50: greedy path",
            14,
            np.median(greedy_path_lengths(result, "DynaMaze-textbook")),
            0,
        ),
    ]


def changing_mazes(figure, runs=20):
    """The book omits these settings."""
    findings = []
    mazes = [
        ("Blocking", "8.4", 3_000, 10, 1e-4, (130, 70)),
        ("Shortcut", "8.5", 6_000, 50, 1e-3, (365, 290)),
    ]
    for axes, (name, number, steps, n, kappa, expected) in zip(
        figure.subplots(1, 2), mazes, strict=True
    ):
        config = dyna_q.Config(
            planning_steps=n, learning_rate=1, gamma=0.95, model="last_outcome", **EPSILON
        )
        result = train(
            f"{name}Maze-textbook",
            config,
            steps,
            runs,
            sweep={"kappa": [kappa, None]},
            log_every=steps // 100,
        )
        # Each episode earns 1, so the count of episodes is the cumulative reward.
        plus, plain = result.curves["episodes"].to_numpy().reshape(2, runs, -1).mean(1)
        labels = {
            "xlabel": "step",
            "ylabel": "cumulative reward",
            "title": f"{name} maze (figure {number})",
        }
        lines(axes, {"Dyna-Q+": plus, "Dyna-Q": plain}, result.curves["step"][:100], **labels)
        findings += [
            near(f"{name}: Dyna-Q+", expected[0], plus[-1], 0.2 * expected[0]),
            near(f"{name}: Dyna-Q", expected[1], plain[-1], max(25, 0.15 * expected[1])),
        ]
    late = {
        "Dyna_Q_plus": 1_200 / (plus[-1] - plus[-21]),
        "long_way": 16,
        "Dyna_Q": 1_200 / (plain[-1] - plain[-21]),
    }
    return [*findings, ordered("Shortcut: late steps an episode", **late)]


def random_walk(figure, runs=100, episodes=100_000):
    env = jaxrl.make_env("RandomWalk-textbook")
    truth, visits = env[0].solve()
    left, right = figure.subplots(1, 2)

    # The policy is fixed, so playing episodes in batches changes nothing but the speed.
    config = prediction.Config(
        method="monte_carlo",
        network=jaxrl.Aggregation(10),
        learning_rate=2 / episodes,
        gamma=1,
        num_envs=50,
        batch_episodes=500,
    )
    run = jaxrl.make_train(env, config, steps=1)
    carry, _ = run.advance(run.init(jaxrl.seed_key(0)), episodes // 500)
    learned = np.asarray(prediction.value(carry.state, jnp.arange(1_000), config))
    best = np.average(truth.reshape(10, -1), 1, visits.reshape(10, -1)).repeat(100)
    curves = {"true value": truth, "gradient Monte Carlo": learned}
    lines(left, curves, xlabel="state", ylabel="value", title="State aggregation (figure 9.1)")

    @jax.jit
    def mean_error(n, alpha):
        config = prediction.Config(
            network=jaxrl.Aggregation(20), n_step=n, learning_rate=alpha, gamma=1, true_values=truth
        )
        run = jaxrl.make_train(env, config, steps=1)

        def first_episodes(key):
            return jax.lax.scan(lambda carry, _: run.advance(carry, 1), run.init(key), length=10)[1]

        errors = jax.lax.map(first_episodes, jax.random.split(jaxrl.seed_key(0), runs))[
            "value_error"
        ]
        return jnp.sqrt(errors).mean()

    alphas, ns = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1]), 2 ** np.arange(10)
    errors = np.array([[mean_error(n, alpha) for alpha in alphas] for n in ns])
    labels = {
        "xlabel": "α",
        "ylabel": "RMS error, first 10 episodes",
        "title": "n-step TD (figure 9.2)",
    }
    lines(
        right,
        {f"n = {n}": x for n, x in zip(ns, errors, strict=True)},
        alphas,
        ylim=(0.25, 0.55),
        **labels,
    )
    best_n = ns[errors.min(1).argmin()]
    return [
        near(
            "Monte Carlo: largest gap to a group's true mean", 0, np.abs(learned - best).max(), 0.07
        ),
        Finding("n-step TD: best n", "2 to 8", str(best_n), 2 <= best_n <= 8),
        near("n-step TD: its RMS error", 0.3, errors.min(), 0.05),
    ]


def mountain_car(figure, runs=100, episodes=500):
    env = jaxrl.make_env("MountainCar-v0", {"max_steps_in_episode": 10**6})
    config = sarsa.Config(network=jaxrl.TileCoding(8, 8), gamma=1, epsilon_start=0, epsilon_end=0)
    rates, steps, sizes = figure.subplots(1, 3)

    def lengths(n, alphas, steps, episodes):
        sweep = {"learning_rate": np.divide(alphas, 8)}
        return per_episode(
            train(env, config.replace(n_step=n), steps, runs, episodes, sweep=sweep), "length"
        ).mean(1)

    one_step = lengths(1, [0.1, 0.2, 0.5], 50_000 + 200 * episodes, episodes)
    (eight_step,) = lengths(8, [0.3], 50_000 + 200 * episodes, episodes)
    labels = {"xlabel": "episode", "ylabel": "steps", "yscale": "log", "ylim": (90, 1_000)}
    curves = {f"α = {alpha}/8": x for alpha, x in zip((0.1, 0.2, 0.5), one_step, strict=True)}
    lines(rates, curves, title="Mountain car (figure 10.2)", **labels)
    lines(
        steps,
        {"n = 1": one_step[2], "n = 8": eight_step},
        title="n-step SARSA (figure 10.3)",
        **labels,
    )

    best = {}
    stable = {
        1: [0.5, 0.9, 1.3, 1.6],
        2: [0.4, 0.8, 1.2, 1.5],
        4: [0.3, 0.6, 0.9, 1.2],
        8: [0.2, 0.4, 0.6, 0.8],
        16: [0.15, 0.25, 0.35, 0.5],
    }
    for n, alphas in stable.items():
        early = lengths(n, alphas, 30_000, 50).mean(1)
        lines(
            sizes,
            {f"n = {n}": early},
            alphas,
            xlabel="α x 8",
            ylabel="steps, first 50 episodes",
            title="α and n (figure 10.4)",
        )
        best[n] = early.min()
    return [
        near("late steps an episode, α = 0.5/8", 120, one_step[2, -50:].mean(), 15),
        ordered(
            "steps in episodes 1 to 100", n_8=eight_step[:100].mean(), n_1=one_step[2, :100].mean()
        ),
        ordered("best of the first 50 episodes", n_4=best[4], n_1=best[1]),
    ]


def short_corridor(figure, runs=100, episodes=1_000):
    plain = {
        "network": jaxrl.MLP(()),
        "optimizer": "sgd",
        "max_grad_norm": None,
        "gamma": 1,
        "batch_episodes": 1,
    }

    def curves(baseline, alphas):
        @jax.jit
        def learn(alpha):
            # The critic's loss is a mean over an episode of about 13 steps, and the book's a sum.
            config = reinforce.Config(
                baseline=baseline,
                learning_rate=alpha,
                critic_rate_scale=13 * 2**-6 / alpha,
                **plain,
            )
            run = jaxrl.make_train("ShortCorridor-textbook", config, steps=1, log_episodes=episodes)

            def one(key):
                state = run.init(key).state
                # The book starts at p(right) = 0.05. The observation is 0, so biases are logits.
                logits = jnp.log(jnp.array([0.95, 0.05]))
                params = jax.tree.map(lambda x: logits if x.ndim == 1 else x, state.policy.params)
                carry = run.init(key, state.replace(policy=state.policy._replace(params=params)))
                carry, _ = run.advance(carry, episodes)
                policy = reinforce.distribution(
                    carry.state.policy.params, state.spec, jnp.zeros((1, 1)), config
                )
                return carry.history[:, 0], jax.nn.softmax(policy.logits)[0, 1]

            returns, right = jax.lax.map(one, jax.random.split(jaxrl.seed_key(0), runs))
            return returns.mean(0), jnp.median(right)

        return [jax.device_get(learn(alpha)) for alpha in alphas]

    exponents = (-12, -13, -14)
    alone = curves("none", [2.0**x for x in exponents])
    ((helped, right),) = curves("value", [2.0**-9])
    panels = {
        "REINFORCE (figure 13.1)": {
            f"α = 2^{x}": curve for x, (curve, _) in zip(exponents, alone, strict=True)
        },
        "With a baseline (figure 13.2)": {
            "baseline, α = 2^-9": helped,
            "none, α = 2^-13": alone[1][0],
        },
    }
    for axes, (title, shown) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.axhline(-11.66, color="grey", ls="--", label="optimal")
        lines(axes, shown, xlabel="episode", ylabel="return", ylim=(-90, -5), title=title)
    return [
        near("p(right) at the end", 0.586, right, 0.04),
        near("return at the end", -11.66, helped[-100:].mean(), 0.7),
        ordered(
            "return in episodes 1 to 200",
            none=alone[1][0][:200].mean(),
            baseline=helped[:200].mean(),
        ),
    ]


def gradient_variance(figure, batches=200):
    """Not from the book: the variance of each policy-gradient estimator on the short corridor."""
    base = reinforce.Config(network=jaxrl.MLP(()), gamma=1, learning_rate=0, batch_episodes=64)
    baselines = ("none", "mean", "optimal")
    sweep = {"reward_to_go": [False, True], "baseline": baselines}
    env = jaxrl.make_env("ShortCorridor-textbook", {"max_steps_in_episode": 100})
    result = train(env, base, 64 * 12 * batches, 1, sweep=sweep)
    variances = result.curves["gradient_variance"].to_numpy().reshape(2, 3)
    axes = figure.subplots()
    for offset, label, row in zip(
        (-0.2, 0.2), ("whole return", "reward to go"), variances, strict=True
    ):
        axes.bar_label(axes.bar(np.arange(3) + offset, row, 0.4, label=label), fmt="%.0f")
    axes.set_xticks(range(3), baselines)
    lines(
        axes,
        {},
        xlabel="baseline",
        ylabel="variance of one episode's gradient",
        title="Policy-gradient estimators",
    )
    none, mean, optimal = variances[0]
    return [ordered("whole return", optimal=optimal, mean=mean, none=none)]


EXPERIMENTS = (
    maximization_bias,
    cliff_walking,
    dyna_maze,
    changing_mazes,
    random_walk,
    mountain_car,
    short_corridor,
    gradient_variance,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument(
        "--figures", type=Path, default=Path(__file__).parents[1] / "docs" / "figures"
    )
    flags, began, agreed = parser.parse_args(), time.perf_counter(), True
    flags.figures.mkdir(exist_ok=True)
    print("| experiment | quantity | expected | measured | |\n|---|---|---|---|---|")
    for experiment in EXPERIMENTS:
        if flags.words and not any(word in experiment.__name__ for word in flags.words):
            continue
        figure, name = Figure(layout="constrained"), experiment.__name__
        for what, expected, measured, agrees in experiment(figure):
            agreed &= agrees
            cells = [name, what, expected, measured, "" if agrees else "differs"]
            print(f"| {' | '.join(cells)} |".replace("_", " "))
        figure.set_size_inches(4.6 * len(figure.axes), 3.4)
        figure.savefig(flags.figures / f"{name}.png", dpi=90)
        print(f"{time.perf_counter() - began:.0f} s", file=sys.stderr)
    raise SystemExit(not agreed)


if __name__ == "__main__":
    main()
