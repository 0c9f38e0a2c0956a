"""A roofline model of an H100's time for a compiled program. It is a model, and no measurement.

Each kernel takes a launch, and the longer of its arithmetic and its traffic with the card's memory.
The rates are 73% of the published arithmetic and 80% of the published bandwidth. The model knows
nothing of the cache, of kernels that overlap, of collectives, of cuDNN's own tiling, or of the cost
of a host–device synchronisation. So trust it for differences of a third or more.
"""

import math

from experiments.checks.h100.program import Computation, Instruction, Program, shapes_of

OPERATIONS_PER_SECOND = {"bf16": 720e12, "f16": 720e12, "f32": 360e12}
CUDNN_OPERATIONS_PER_SECOND = 500e12
BYTES_PER_SECOND = 2.7e12
LAUNCH_SECONDS = 3e-6
RESULTS_PER_WAVE = 132 * 128 * 128
"""Each of the card's processors computes a block of 128 × 128 results at a time."""
_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "partition-id", "async-done", "copy-done"),
}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITE_IN_PLACE = {"dynamic-update-slice", "scatter"}


def milliseconds(program: Program, *, live: float = 1.0, branch: int = -1) -> float:
    """The modelled time of one call.

    Args:
        program: Compiled with `cards.CUBLAS`, so that each product is a kernel of its own.
        live: The share of a loop's turns in which a conditional inside it takes its last branch.
        branch: The branch that any other conditional takes.
    """

    def seconds(name: str, trips: int = 1) -> float:
        computation, total = program.computations[name], 0.0
        for instruction in computation.values():
            called = instruction.called
            if instruction.opcode == "conditional" and trips > 1:
                share = math.ceil(live * trips) / trips
                total += share * seconds(called[-1]) + (1 - share) * seconds(called[0])
            elif instruction.opcode == "conditional":
                total += seconds(called[branch])
            elif instruction.opcode in ("while", "call", "async-start"):
                total += (instruction.trips or 1) * seconds(called[0], instruction.trips or 1)
            elif instruction.opcode not in _NO_KERNEL:
                total += _kernel_seconds(instruction, computation, program)
        return total

    return 1e3 * seconds("ENTRY")


def _kernel_seconds(instruction: Instruction, computation: Computation, program: Program) -> float:
    if instruction.opcode == "fusion":
        fused = program.computations[instruction.called[0]]
        arithmetic = sum(_product_seconds(inner, fused) for inner in fused.values())
        traffic = sum(_read(x, fused) for x in fused.values() if x.opcode == "parameter")
        traffic += _written(list(fused.values())[-1], fused)
    else:
        arithmetic = _product_seconds(instruction, computation)
        # The second result of a call of cuBLAS is scratch space.
        results = shapes_of(instruction.type)[: 1 if instruction.opcode == "custom-call" else None]
        traffic = sum(shape.bytes for shape in results)
        traffic += sum(computation[name].bytes for name in instruction.operands)
    return LAUNCH_SECONDS + max(arithmetic, traffic / BYTES_PER_SECOND)


def _product_seconds(instruction: Instruction, computation: Computation) -> float:
    if "__cudnn$fmha" in instruction.rest:
        return _attention_operations(instruction, computation) / CUDNN_OPERATIONS_PER_SECOND
    if not (operations := instruction.operations(computation)):
        return 0
    dtype = shapes_of(computation[instruction.operands[0]].type)[0].dtype
    waves = math.prod(shapes_of(instruction.type)[0].sizes) / RESULTS_PER_WAVE
    # A last wave that is part empty leaves processors idle. cuBLAS wins half back by splitting.
    busy = max(0.5, waves / math.ceil(waves))
    return operations / (busy * OPERATIONS_PER_SECOND.get(dtype, 60e12))


def _attention_operations(instruction: Instruction, computation: Computation) -> float:
    """Flash attention has two products in its forward pass and five in its backward pass."""
    q, k = (shapes_of(computation[name].type)[0].sizes for name in instruction.operands[:2])
    products = 5 if "SoftmaxBackward" in instruction.rest else 2
    visible = 0.5 if 'CAUSAL"' in instruction.rest else 1
    return 2 * products * visible * math.prod(q) * k[1]


def _read(value: Instruction, fused: Computation) -> float:
    """The bytes that a fused kernel reads of one of its inputs."""

    def by(user: Instruction) -> float:
        if user.opcode == "bitcast":
            return _read(user, fused)
        if value.name in user.operands[1:] or user.opcode not in _READ_A_PART | _WRITE_IN_PLACE:
            return value.bytes
        return user.bytes if user.opcode in _READ_A_PART else 0

    users = [user for user in fused.values() if value.name in user.operands]
    return min(value.bytes, sum(map(by, users))) if users else value.bytes


def _written(result: Instruction, fused: Computation) -> float:
    """The bytes that a fused kernel moves for a result. A scatter reads what it adds to."""
    operands = [fused[name] for name in result.operands]
    if result.opcode in ("tuple", "bitcast"):
        return sum(_written(operand, fused) for operand in operands)
    if result.opcode == "scatter":
        return 2 * operands[-1].bytes
    return operands[1].bytes if result.opcode == "dynamic-update-slice" else result.bytes
