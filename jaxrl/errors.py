"""The errors that jaxrl raises."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

# What Stable-Baselines3, CleanRL and PureJaxRL call our settings. The first that exists applies.
USUAL_NAMES = {
    "learning_rate": "lr q_lr policy_lr step_size",
    "steps": "total_timesteps n_timesteps timesteps total_steps",
    "rollout_length": "n_steps num_steps",
    "n_step": "n_steps num_steps",
    "num_envs": "n_envs",
    "epochs": "n_epochs update_epochs num_epochs",
    "minibatches": "num_minibatches batch_size minibatch_size",
    "batch_size": "buffer_batch_size minibatch_size",
    "entropy_weight": "ent_coef entropy_coef",
    "initial_temperature": "ent_coef alpha",
    "critic_rate_scale": "vf_coef",
    "clip_range": "clip_coef clip_eps",
    "normalize_advantages": "norm_adv normalize_advantage",
    "normalize_obs": "norm_obs normalize normalize_env",
    "normalize_rewards": "norm_reward",
    "decay_steps": "anneal_lr lr_linear_decay",
    "epsilon_start": "exploration_initial_eps start_e eps_start",
    "epsilon_end": "exploration_final_eps end_e epsilon_finish eps_finish",
    "epsilon_steps": "exploration_fraction epsilon_anneal_time eps_decay",
    "target_period": "target_update_interval target_network_frequency",
    "replay_ratio": "train_freq train_frequency gradient_steps training_interval",
    "policy_delay": "policy_frequency",
    "exploration_std": "exploration_noise action_noise",
    "smoothing_std": "target_policy_noise policy_noise",
    "smoothing_clip": "target_noise_clip noise_clip",
    "noise_period": "use_sde sde_sample_freq",
    "network": "policy policy_kwargs net_arch hidden_size activation",
    "gamma": "discount",
    "td_lambda": "lambda q_lambda",
    "atoms": "n_atoms n_quantiles",
    "value_min": "v_min",
    "value_max": "v_max",
    "env": "env_id env_name",
    "seeds": "seed num_seeds",
    "eval_every": "eval_freq",
    "eval_episodes": "n_eval_episodes",
    "tensorboard": "tensorboard_log",
    "out": "log_folder",
}
MOST_LISTED = 40
MORE_MEMORY = "Resume with more memory, or with a larger memory_gib if there is enough."


class InputError(ValueError):
    """Something that the caller can put right. The message says what, and how."""


class TooLargeError(InputError):
    """A `problem` of size and its remedy. A resumed run's settings are fixed, so it has another."""

    def __init__(self, problem: str, remedy: str = "", on_resume: str = MORE_MEMORY) -> None:
        super().__init__(f"{problem} {remedy}".strip())
        self.problem, self.on_resume = problem, on_resume


class StorageError(OSError):
    """A run folder cannot be written or read. The message says why, and what is still intact."""


@contextlib.contextmanager
def about(label: str) -> Iterator[None]:
    """Begin any `InputError` with the label of the part that it concerns."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, suggesting one that is surely meant."""
    choices, typed = {_plain(choice): choice for choice in known}, _plain(name)
    near = [x for x in choices if typed in USUAL_NAMES.get(x, "").split()]
    near += [x for x in choices if sorted(x) == sorted(typed)]
    near += [x for x in choices if len(x) == len(typed) > 2 and sum(map(str.__ne__, x, typed)) == 1]
    near += difflib.get_close_matches(typed, choices, n=1, cutoff=0.8)
    near += [x for x in choices if len(typed) > 3 and x.startswith(f"{typed}_")]
    if near:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {choices[near[0]]!r}?")
    if len(choices) > MOST_LISTED and str(name).startswith("-"):
        return InputError(f"Unknown {kind} {name!r}. See --help.")
    return InputError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices.values())}.")


def _plain(name: object) -> str:
    return str(name).lower().lstrip("-").replace("-", "_")
