"""One file of pure functions for each algorithm."""

import lazy_loader

BUILT_IN = (
    "dqn",
    "reinforce",
    "q_actor_critic",
    "a2c",
    "cem",
    "prediction",
    "sarsa",
    "q_learning",
    "dyna_q",
    "dyna",
    "ppo",
    "pqn",
    "sac",
    "td3",
)
VARIANTS = {"rainbow": "dqn"}  # names that choose another set of an algorithm's presets

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=BUILT_IN)
