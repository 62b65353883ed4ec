"""Tells Shardy how splits carry over between a program's operands and results: along the factors that they share."""

import math

from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule

from jaxq.runtime.partitioning.axes import Label, is_capital, small
from jaxq.runtime.partitioning.program import Port, Program


def sharding_rule(program: Program) -> SdyShardingRule:
    """Codes and their scales differ in length, so a label's factor is the greatest that divides all of its axes."""
    capitals = {small(label) for port in program.ports for label in port.labels if is_capital(label)}

    def links(port: Port, is_operand: bool) -> list[Label]:
        if is_operand and len(port.labels) == 1 and port.labels[0] in capitals:
            return ["_"]  # FSDP may split a bias unlike its weight, which Shardy would take for a conflict.
        labels = (program.leading_row_axis if label == "#" else small(label) for label in port.labels)
        return [label if length > 1 else "_" for label, length in zip(labels, port.shape, strict=True)]

    count = len(program.operands)
    ports = [list(zip(links(port, index < count), port.shape, strict=True)) for index, port in enumerate(program.ports)]
    common: dict[Label, int] = {}
    for label, length in (axis for port in ports for axis in port):
        common[label] = math.gcd(common.get(label, 0), length)
    shared = {label: f"label{index}" for index, label in enumerate(common) if label != "_" and common[label] > 1}
    sizes: dict[str, int] = {}

    def factors(own: str, label: Label, length: int) -> str | CompoundFactor:
        if label not in shared or length == common[label]:
            return shared.get(label, own)
        sizes.update({shared[label]: common[label], own: length // common[label]})
        return CompoundFactor(shared[label], own)

    mappings = tuple(
        ArrayMapping(*(factors(f"port{index}_{number}", *axis) for number, axis in enumerate(port)))
        for index, port in enumerate(ports)
    )
    # JAX refuses the size of a factor that is a whole axis.
    unknown = {factor: size for factor, size in sizes.items() if not any(factor in each for each in mappings)}
    # Shardy follows these last. Otherwise a large weight under FSDP would take the rows' mesh axes for itself.
    last = tuple(factor for label, factor in shared.items() if label in capitals)
    return SdyShardingRule(mappings[:count], mappings[count:], permutation_factors=last, **unknown)  # type: ignore[arg-type]
