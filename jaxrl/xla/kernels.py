"""A last compiler pass for CPU, which joins runs of small operations into one kernel each.

XLA launches a kernel for every fused operation, and an environment step has about 80 of them, each
cheaper than its launch. XLA can compile a call to a single kernel, but only does so for tiny loops.
This pass moves each run of operations between two library calls, such as matrix products, into such
a call. It comes after scheduling, so the operations and their order stay as they were.
"""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend import xla
from jaxlib.xla_client import hlo

# Only functions of this name are changed. It is part of the key of JAX's compilation cache, which
# knows nothing else of this pass.
PROGRAM = f"jaxrl_{zlib.crc32(Path(__file__).read_bytes()):08x}"
MAX_BYTES = 2**24  # larger programs hold data, which would take long to print and parse

# Anything else may need XLA's runtime, which a joined kernel cannot call.
FREE = {"bitcast", "constant", "get-tuple-element", "parameter", "tuple"}  # these launch nothing
CONTROL = {"call", "conditional", "while"}
PLAIN = {"concatenate", "copy"}
UNFUSABLE = {"convolution", "custom-call", "dot", "scatter"}
LARGE = 2**12  # results past this size hide their launch, and get better code alone
# Two hashes' worth. In a joined kernel, the time to vectorize a loop over a longer chain of them,
# as from a seed to a layer's first weights, grows exponentially.
MOST_XORS = 96
ONE_KERNEL = 'frontend_attributes={xla_cpu_small_call="true"}'

_COMPUTATION = re.compile(r"^((?:ENTRY )?%(\S+) [^\n]*\{)\n(.*?)\n\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r" *(ROOT )?%(\S+) = (.*?) ([a-z0-9-]+)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")


class _Instruction(NamedTuple):
    root: str  # "ROOT " or nothing
    name: str
    shape: str
    opcode: str
    rest: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    @property
    def size(self) -> int:
        """The elements in its first result."""
        return math.prod(map(int, re.findall(r"\d+", re.findall(r"\[.*?\]", self.shape)[0])))

    @property
    def is_vector_product(self) -> bool:
        """XLA writes good code for these itself. Larger products need its libraries."""
        is_vector = re.match(r"f32\[(\d+|1,\d+|\d+,1)\]", self.shape)
        return self.opcode == "dot" and bool(is_vector) and "batch_dims" not in self.rest

    def __str__(self) -> str:
        return f"{self.root}%{self.name} = {self.shape} {self.opcode}({self.rest}"


@functools.cache
def register() -> None:
    """Add the pass to the CPU compiler."""
    last = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(_transform, name=PROGRAM, stage=last, platforms="cpu")


def _transform(serialized: bytes) -> bytes | None:
    is_ours = f"jit_{PROGRAM}".encode() in serialized[:32]  # a module starts with its name
    if not is_ours or len(serialized) > MAX_BYTES:
        return None
    module = hlo.HloModule.from_serialized_hlo_module_proto(serialized)
    return hlo.hlo_module_from_text(join(_printed(module))).as_serialized_hlo_module_proto()


def _printed(module: Any) -> str:
    """Text that parses back to the same computation."""
    options = hlo.HloPrintOptions()
    options.print_large_constants, options.print_operand_shape = True, False
    options.print_metadata = False
    options.print_control_dependencies = False  # the schedule has already obeyed them
    return re.sub(r"(?<=[({ ])-0(?=[,)} ])", "-0.0", module.to_string(options))  # -0 reads as 0


def join(module: str) -> str:
    """The text of a scheduled HLO module, with its runs of joinable operations as calls."""
    found = list(_COMPUTATION.finditer(module))
    bodies = {match[2]: match[3] for match in found}

    @functools.cache
    def instructions(computation: str) -> list[_Instruction]:
        lines = bodies[computation].splitlines()
        return [_Instruction(*_INSTRUCTION.findall(line)[0]) for line in lines]

    def called(one: _Instruction) -> list[str]:
        return [name for name in _NAME.findall(one.rest.partition(")")[2]) if name in bodies]

    @functools.cache
    def joinable(one: _Instruction) -> bool:
        inner = [x for name in called(one) for x in instructions(name)]
        if '"outer_dimension_partitions":["' in one.rest:  # XLA splits it between cores
            return False
        if one.opcode == "fusion":
            is_plain = all(x.opcode not in UNFUSABLE or x.is_vector_product for x in inner)
            is_small = one.size <= LARGE or inner[-1].opcode == "dynamic-update-slice"
            is_deep = one.size > 4 and sum(x.opcode == "xor" for x in inner) > MOST_XORS
            return is_plain and is_small and not is_deep and "kind=kCustom" not in one.rest
        if one.opcode in PLAIN:
            return one.size <= LARGE
        is_known = one.opcode in FREE | CONTROL or one.is_vector_product
        return is_known and all(map(joinable, inner))

    def launched(computation: str) -> Iterator[str]:
        """A computation, and those below it whose operations are still launched one by one."""
        yield computation
        for one in instructions(computation):
            if one.opcode in CONTROL and not joinable(one):
                for name in called(one):
                    yield from launched(name)

    changed = set(launched(next(x[2] for x in found if x[1].startswith("ENTRY"))))

    def rewrite(match: re.Match[str]) -> str:
        if match[2] not in changed:
            return match[0]
        body = instructions(match[2])
        kernels: list[Any] = []
        lines: list[Any] = []
        for is_joinable, group in itertools.groupby(body, joinable):
            run = list(group)
            kernel, rest = _outline(run, body) if is_joinable else ([], run)
            kernels += kernel
            lines += rest
        return "\n".join(map(str, [*kernels, match[1], *lines, "}"]))

    return _COMPUTATION.sub(rewrite, module)


def _outline(run: list[_Instruction], body: list[_Instruction]) -> tuple[list[Any], list[Any]]:
    """The lines of a computation that holds `run`, and the lines that take its place in `body`."""
    before, inside, after = [], [], []
    made: set[str] = set()
    for one in run:
        if one.root and one.opcode == "tuple":
            after.append(one)
        elif one.opcode in FREE - {"bitcast", "tuple"} and made.isdisjoint(one.operands):
            before.append(one)
        else:
            inside.append(one)
            made.add(one.name)
    work = [one for one in inside if one.opcode not in FREE]
    if len(work) < 2 and not any(one.opcode == "while" for one in work):
        return [], run
    needed = {name for one in inside for name in one.operands} - made
    wanted = {name for one in body if one.name not in made for name in one.operands}
    inputs = [one for one in body if one.name in needed]
    outputs = [one for one in inside if one.name in wanted or one.root]

    def listed(instructions: list[_Instruction]) -> str:
        return ", ".join(f"%{one.name}" for one in instructions)

    name, shape = f"{work[0].name}.joined", f"({', '.join(one.shape for one in outputs)})"
    kernel = [
        f"%{name}.kernel {{",
        *(f"%{one.name} = {one.shape} parameter({i})" for i, one in enumerate(inputs)),
        *(one._replace(root="") for one in inside),
        f"ROOT %{name}.outputs = {shape} tuple({listed(outputs)})",
        "}",
    ]
    call = f"%{name} = {shape} call({listed(inputs)}), to_apply=%{name}.kernel, {ONE_KERNEL}"
    results = [
        one._replace(opcode="get-tuple-element", rest=f"%{name}), index={i}")
        for i, one in enumerate(outputs)
    ]
    return kernel, [*before, call, *results, *after]
