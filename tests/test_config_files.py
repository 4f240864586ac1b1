"""TOML files, the flags that override them, and the notation of their values."""

import pytest

import jaxrl
from jaxrl import InputError
from jaxrl.algorithms import BUILT_IN, registry
from jaxrl.cli import train_flags
from jaxrl.experiment import config_file, manifests
from jaxrl.networks import notation

FILE = """\
# Gravité
algorithm = "dqn"
env = "CartPole-v1"
steps = 2e4
seeds = [3, 1]

[config]
gamma = 0.9
max_grad_norm = "none"
network = "MLP((8,), layer_norm=true)"

[env_params]
length = 1

[sweep]
tau = [0.5, 1]
env.gravity = [9.8, 3.7]
"""


@pytest.fixture
def plan(tmp_path):
    def make(*flags, text=FILE, encoding="utf-8"):
        (tmp_path / "a.toml").write_bytes(text.encode(encoding))
        document, _ = train_flags.parse([*flags, "--config", str(tmp_path / "a.toml")])
        return config_file.to_plan(document)

    return make


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_as_any_system_saves_it(plan, encoding, newline):
    made = plan(text=FILE.replace("\n", newline), encoding=encoding)
    assert (made.options.steps, made.seeds, made.env[1].length) == (20_000, [3, 1], 1)
    assert (made.config.gamma, made.config.max_grad_norm) == (0.9, None)
    assert made.config.network == jaxrl.MLP((8,), layer_norm=True)
    assert made.settings == [{"tau": t, "env.gravity": g} for t in (0.5, 1) for g in (9.8, 3.7)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_not_toml(plan, encoding):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        plan(encoding=encoding)


def test_flags_override_the_file(plan):
    made = plan(*["--gamma", "0.5", "--seeds", "3", "--tau", "0.1", "--env-param", "length=2"])
    assert (made.config.gamma, made.seeds, made.env[1].length) == (0.5, [0, 1, 2], 2)
    assert (made.config.tau, made.config.max_grad_norm) == (0.1, None)
    assert made.settings == [{"env.gravity": 9.8}, {"env.gravity": 3.7}]
    swept = plan("--sweep", "env.gravity=-1", "--sweep", "network=MLP((4,4)),MLP((2,))").settings
    assert swept[1] == {"tau": 0.5, "env.gravity": -1, "network": jaxrl.MLP((2,))}


def test_flags_override_a_list_of_settings(plan):
    text = FILE.split("[sweep]")[0] + "[[sweep]]\ntau = 0.5\nn_step = 2\n[[sweep]]\nn_step = 2"
    assert plan("--sweep", "tau=0.1,0.2", text=text).settings == [
        {"n_step": 2, "tau": 0.1},
        {"n_step": 2, "tau": 0.2},
    ]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("steps =", "stpes =", "'stpes'. Did you mean 'steps'"),
        ("gamma =", "gama =", "'gama'. Did you mean 'gamma'"),
        ("length =", "lenght =", "'lenght'. Did you mean 'length'"),
        ("tau =", "tua =", "'tua'"),
        ("[config]", "", r"gamma belongs under \[config\]"),
        ("gamma =", "eval_every =", "eval_every belongs at the top"),
        ("0.9", '"0.9"', "gamma must be a finite number"),
        ("0.9", "true", "gamma must be a finite number"),
        ("0.9", "0,9", "line 8"),
        ("2e4", "2000.5", "steps must be a whole number"),
        ("[3, 1]", '"3"', "seeds must be a count or a list"),
        ("[3, 1]", "true", "seeds must be a whole number"),
        ('"CartPole-v1"', "1", "env must be text"),
        ("[0.5, 1]", "0.5", "list of values for tau"),
        ("MLP(", "MPL(", "Unknown network 'MPL'"),
        ('"MLP((8,), layer_norm=true)"', "[8]", "network must be"),
        ('"MLP((8,), layer_norm=true)"', '"custom:Net()"', "network is a Python object"),
    ],
)
def test_an_error_names_the_key(plan, old, new, message):
    with pytest.raises(InputError, match=message):
        plan(text=FILE.replace(old, new))


def test_none_can_be_a_choice(plan):
    text = 'env = "CartPole-v1"'
    made = plan("reinforce", "--baseline", "none", "--max-grad-norm", "none", text=text)
    assert (made.config.baseline, made.config.max_grad_norm) == ("none", None)
    assert manifests.replan(manifests.describe(made), None, None, None).config == made.config
    swept = plan("reinforce", "--sweep", "baseline=none,mean", text=text)
    assert [setup.config.baseline for setup in swept.setups] == ["none", "mean"]


@pytest.mark.parametrize("algorithm", BUILT_IN)
def test_every_config_survives_being_written_down(algorithm):
    settings = registry.find(algorithm).Config
    config = settings()
    assert settings(**notation.read(notation.write(vars(config)), settings)) == config


@pytest.mark.parametrize(
    "network", [jaxrl.ConvNet(stride=2), jaxrl.Table(), jaxrl.TileCoding(), jaxrl.Fourier()]
)
def test_every_network_survives_being_written_down(network):
    assert notation.read({"network": notation.write(network)}) == {"network": network}
