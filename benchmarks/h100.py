"""NVIDIA's compiler without a card: what a program would launch and move on an H100.

It needs the `cuda` extra, but no driver. Import it before JAX starts a back end.
Nothing runs, so these are counts and never speeds. A real card tunes its matrix kernels by timing
them, which can change a count by a few.
"""

import dataclasses
import functools
import math
import os
import re
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
from jax.experimental import topologies

SPECIFICATION = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1_024,
    "threads_per_core_limit": 2_048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
BOOKKEEPING = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
READS_A_PART = {"dynamic-slice", "gather", "slice"}
WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # which operand is that part


def card() -> Any:
    """A device that can be compiled for."""
    return cards(1)[0]


@functools.cache
def cards(count: int) -> list[Any]:
    """So many in one machine."""
    fields = " ".join(f"{name}: {value}" for name, value in SPECIFICATION.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {{ '
        f"{fields} }} runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 12 }}"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{count}", target_config=target
    )
    return topology.devices


def over_seeds(run: Any, seeds: int) -> Any:
    """`jax.jit(jax.vmap(run))`, compiled for the card."""
    on_card = jax.sharding.SingleDeviceSharding(card())
    keys = jax.ShapeDtypeStruct((seeds,), jax.random.key(0).dtype, sharding=on_card)
    return jax.jit(jax.vmap(run)).lower(keys).compile()


@dataclasses.dataclass
class Cost:
    """Of one execution, without its loops of unknown length, which are listed by their bodies.

    Attributes:
        waits: How often the host must read a condition: at each branch, and at each such loop.
        moved: Bytes that kernels read and write, as if there were no cache.
        largest_in_loop: The most bytes that one kernel inside any loop moves.
    """

    kernels: float = 0
    waits: float = 0
    moved: float = 0
    largest: int = 0
    largest_in_loop: int = 0
    open_loops: list["Cost"] = dataclasses.field(default_factory=list)

    def add(self, other: "Cost", times: float = 1, in_loop: bool = False) -> "Cost":
        for name in ("kernels", "waits", "moved"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.largest = max(self.largest, other.largest)
        inner = other.largest if in_loop else other.largest_in_loop
        self.largest_in_loop = max(self.largest_in_loop, inner)
        self.open_loops += other.open_loops if times else []
        return self

    def per(self, count: int) -> "Cost":
        return Cost().add(self, 1 / count)


class _Line(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def sizes(self) -> list[int]:
        """The bytes of each of its results."""
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", self.shape)
        return [
            math.prod(map(int, re.findall(r"\d+", x))) * int(bits or 8) // 8 for bits, x in arrays
        ]

    def called(self, role: str) -> list[str]:
        listed = re.search(rf"{role}=(\{{.*?\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", listed[1]) if listed else []


def collectives(program: Any) -> list[tuple[str, int]]:
    """Each exchange between cards, with the bytes of its largest array."""
    lines = (line for body in _parse(program.as_text())[0].values() for line in body.values())
    kinds = "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"
    return [
        (kind, max(x.sizes)) for x in lines if (kind := x.opcode.removesuffix("-start")) in kinds
    ]


def cost(program: Any) -> Cost:
    """What a compiled program costs. A branch has its most kernels, and its fewest bytes."""
    computations, entry = _parse(program.as_text())

    def of(name: str) -> Cost:
        total, lines = Cost(), computations[name]
        for line in lines.values():
            if line.opcode == "while":
                body = of(*line.called("body"))
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line.attributes)
                total.add(body, int(known[1]) if known else 0, in_loop=True)
                total.add(Cost() if known else Cost(waits=1, open_loops=[body]))
            elif line.opcode == "conditional":
                roles = "branch_computations", "true_computation", "false_computation"
                branches = [of(name) for role in roles for name in line.called(role)]
                dearest = max(branches, key=lambda branch: branch.kernels)
                total.add(dataclasses.replace(dearest, moved=min(x.moved for x in branches)))
                total.waits += 1
            elif line.opcode == "call":
                total.add(of(*line.called("to_apply")))
            elif line.opcode not in BOOKKEEPING and not line.opcode.endswith("-done"):
                moved = _moved(line, lines, computations)
                total.add(Cost(kernels=1, moved=moved, largest=moved))
        return total

    return of(entry)


def _parse(text: str) -> tuple[dict[str, dict[str, _Line]], str]:
    computations: dict[str, dict[str, _Line]] = {}
    for row in text.splitlines():
        if header := re.fullmatch(r"(ENTRY )?%(\S+) .*\{", row):
            lines = computations[header[2]] = {}
        elif found := re.fullmatch(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z0-9-]+)\((.*?)\)(.*)", row):
            operands = re.findall(r"%([\w.-]+)", found[4])
            lines[found[1]] = _Line(found[1], found[2], found[3], operands, found[5])
    return computations, re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)[0]


def _moved(kernel: _Line, lines: dict[str, _Line], computations: Any) -> int:
    if not kernel.called("calls"):  # a library call's further results are its scratch space
        return kernel.sizes[0] + sum(sum(lines[name].sizes) for name in kernel.operands)
    inner: dict[str, _Line] = computations[kernel.called("calls")[0]]

    def read(value: _Line) -> int:
        def part(user: _Line) -> int:
            if user.opcode in READS_A_PART and user.operands[0] == value.name:
                return sum(user.sizes)
            if user.opcode in WRITES_A_PART and user.operands[0] == value.name:
                return 0
            return read(user) if user.opcode == "bitcast" else sum(value.sizes)

        users = [line for line in inner.values() if value.name in line.operands]
        return min(sum(value.sizes), sum(map(part, users))) if users else sum(value.sizes)

    def written(value: _Line) -> int:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(inner[name]) for name in value.operands)
        if value.opcode in WRITES_A_PART:
            source = inner[value.operands[0]]
            while source.opcode == "bitcast":
                source = inner[source.operands[0]]
            if source.opcode == "parameter":
                return sum(inner[value.operands[WRITES_A_PART[value.opcode]]].sizes)
        return sum(value.sizes)

    parameters = [line for line in inner.values() if line.opcode == "parameter"]
    return sum(map(read, parameters)) + written([*inner.values()][-1])
