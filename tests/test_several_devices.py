"""One run on several devices, and the command line in a job of several processes."""

import json
import socket

import pytest
from experiments import finished, python

pytestmark = pytest.mark.long

SPREAD = """
import sys
import jax, numpy as np, pytest
import jaxrl
from jaxrl import MLP, dqn, ppo
from jaxrl.runtime import wave
from probes import assert_close

config = {
    "ppo": ppo.Config(
        network=jaxrl.Recurrent(MLP(()), 4), critic_network=MLP((8,)), num_envs=8, rollout_length=8,
        minibatches=2, epochs=2, normalize_obs=True, normalize_rewards=True,
    ),
    "dqn": dqn.Config(
        network=MLP((8,)), num_envs=8, batch_size=16, buffer_size=128, learning_starts=64, n_step=2,
        prioritized=True, normalize_obs=True,
    ),
}[sys.argv[1]]
shares, advance = set(), wave.Wave.advance
def watched(self, steps):
    for batch in self._batches:
        parts = batch.carry.envs.obs.addressable_shards
        shares.add((tuple(x.device.id for x in parts), parts[0].data.shape[1]))
    advance(self, steps)
wave.Wave.advance = watched

options = {"seeds": 2, "eval_episodes": 4, "log_every": 64, "progress": False}
jaxrl.train("CartPole-v1", config, 256, devices_per_run=2, out=sys.argv[2], **options)
assert shares == {((0, 1), 4), ((2, 3), 4)}, shares
spread = jaxrl.resume(sys.argv[2], 512, devices_per_run=4, progress=False)
assert ((0, 1, 2, 3), 2) in shares
alone = jaxrl.train("CartPole-v1", config, 512, **options)
for run in (0, 1):
    assert_close(spread.state(run), alone.state(run), 1e-4)
assert_close(spread.curves.to_numpy(), alone.curves.to_numpy(), 1e-3)
for message, changes in {"has 4 devices": 5, "must divide num_envs": 3}.items():
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.train("CartPole-v1", config, 512, devices_per_run=changes)
with pytest.raises(jaxrl.InputError, match="not for whole episodes"):
    jaxrl.train("CartPole-v1", "cem", devices_per_run=2)
"""


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_spread_run_is_the_same_run_and_resumes_on_other_devices(algorithm, tmp_path):
    status, _, errors = finished(
        python(SPREAD, algorithm, tmp_path / "run", JAX_NUM_CPU_DEVICES="4")
    )
    assert status == 0, errors


@pytest.mark.parametrize("scheduler", ["SLURM", None])
def test_the_command_line_joins_a_job(scheduler, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start(index):
        flags = ["--coordinator", f"127.0.0.1:{port}", "--processes", 2, "--process-id", index]
        job = {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
        if scheduler:
            flags = ["--distributed"]
            job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
            job |= {
                "SLURM_PROCID": str(index),
                "SLURM_LOCALID": str(index),
                "JAX_COORDINATOR_PORT": str(port),
            }
        task = (
            ["--suite", "DynaMaze-textbook,FrozenLake-misc"]
            if scheduler
            else ["--env", "FrozenLake-misc"]
        )
        work = [
            "--steps",
            50,
            "--seeds",
            4,
            "--eval-episodes",
            0,
            "--out",
            tmp_path / "run",
            "--json",
        ]
        script = "import sys; from jaxrl.cli.main import main; sys.exit(main())"
        return python(script, "train", "q_learning", *task, *work, *flags, **job)

    first, second = map(finished, [start(0), start(1)])
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    told = json.loads(first[1].splitlines()[-1])
    assert len((told["tasks"]["FrozenLake-misc"] if scheduler else told)["runs"]) == 4
    assert "runs" not in second[1]
    (manifest, *_) = (json.loads(x.read_text()) for x in (tmp_path / "run").rglob("manifest.json"))
    assert (manifest["processes"], len(manifest["waves"])) == (2, 2)
