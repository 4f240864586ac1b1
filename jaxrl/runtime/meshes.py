"""The devices that one batch of runs lives on, and where each of its arrays lies there."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from jaxrl.errors import InputError
from jaxrl.loops.carry import Carry, Setup
from jaxrl.replay.ring import Ring
from jaxrl.xla.spreading import AXIS

Target = Any  # a device, or a mesh of several


def targets(devices_per_run: int) -> list[Target]:
    """This process's devices, alone or in groups."""
    devices = jax.local_devices()
    if devices_per_run > len(devices):
        raise InputError(
            f"devices_per_run is {devices_per_run}, and this process has {len(devices)} devices. "
            "Lower it, which resume can do too."
        )
    if devices_per_run == 1:
        return devices
    starts = range(0, len(devices) - devices_per_run + 1, devices_per_run)
    return [Mesh(np.array(devices[i : i + devices_per_run]), (AXIS,)) for i in starts]


def check(setup: Setup, devices_per_run: int) -> None:
    """Refuse a run that cannot be spread."""
    targets(devices_per_run)
    if devices_per_run > 1 and (setup.pace.varies or setup.task.is_outside):
        raise InputError(
            "devices_per_run is for rollouts or replay in a JAX environment, and not for whole "
            "episodes or an environment outside JAX."
        )
    if setup.config.num_envs % devices_per_run:
        raise InputError(
            f"devices_per_run ({devices_per_run}) must divide num_envs ({setup.config.num_envs})."
        )


def platform(target: Target) -> str:
    """Such as "cpu"."""
    return str((target.devices[0] if isinstance(target, Mesh) else target).platform)


def split_parts(carry: Carry) -> Any:
    """Those of which each device holds a share: the environments, and the ring's transitions."""
    ring = carry.memory
    return carry.envs, {"table": ring.table, "stores": ring.stores} if isinstance(
        ring, Ring
    ) else {}


def shardings(target: Target, tree: Any) -> Any:
    """One for each array of a batch of runs."""
    if not isinstance(target, Mesh):
        return jax.tree.map(lambda _: SingleDeviceSharding(target), tree)

    def all_of(part: Any, *axes: Any) -> Any:
        return jax.tree.map(lambda _: NamedSharding(target, PartitionSpec(*axes)), part)

    def of(part: Any) -> Any:
        whole = all_of(part)
        if not isinstance(part, Carry):
            return whole
        envs, ring = all_of(split_parts(part), None, AXIS)
        return whole.replace(
            envs=envs, memory=whole.memory.replace(**ring) if ring else whole.memory
        )

    return jax.tree.map(of, tree, is_leaf=lambda x: isinstance(x, Carry))


def put(target: Target, tree: Any) -> Any:
    """A batch's arrays on their devices."""
    return jax.device_put(tree, shardings(target, tree))
