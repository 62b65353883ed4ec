"""`make_plan`."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxq.formats.format import Format, get_format
from jaxq.plan.architectures import NOT_QUANTIZED, SENSITIVE
from jaxq.plan.patterns import ends_with, family, is_skipped, which_members
from jaxq.plan.weights import Weight

Formats = str | Format | Mapping[str, str | Format | None]
"""What a whole model takes as its format.

It is a name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins:
`{"down_proj": "fp8_row", "*": "nvfp4"}`.
"""


class Step(NamedTuple):
    """What a `Plan` does with one weight.

    Attributes:
        weight: What is known of the weight.
        format: The format that it gets, or None if it stays wide.
        reason: Why it stays wide, if it does.
    """

    weight: Weight
    format: Format | None
    reason: str | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that the weight takes after the conversion, with its scales."""
        if self.format is None:
            return self.weight.nbytes
        count, rows, columns = self.weight.matrices
        scales = math.prod(self.format.scales_shape((rows, columns))) * self.format.scale_dtype.itemsize
        return count * (rows * columns // self.format.codes_per_byte + scales + 4 * self.format.two_level)


class Plan(Mapping[str, Step]):
    """The format that each of a model's weights gets, or the reason why it stays wide. Print it for a table.

    It maps the name of each tensor of two axes or more to a `Step`. `jaxq.plan_weights`, `jaxq.plan_params` and
    `make_plan` return one.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = {step.weight.name: step for step in steps}

    def __getitem__(self, name: str) -> Step:
        """Returns what is done with the weight of this name."""
        return self._steps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def formats(self) -> dict[str, Format]:
        """The format of each weight that is quantized, by its name."""
        return {name: step.format for name, step in self.items() if step.format}

    @property
    def bytes_before(self) -> int:
        """The bytes that all these weights take as they are."""
        return sum(step.weight.nbytes for step in self.values())

    @property
    def bytes_after(self) -> int:
        """The bytes that they take after the conversion, with their scales."""
        return sum(step.nbytes for step in self.values())

    def __repr__(self) -> str:
        families: dict[str, dict[tuple[str, str], list[Step]]] = {}
        for name, step in self.items():
            outcome = (step.format.name, "") if step.format else ("wide", f": {step.reason}")
            families.setdefault(family(name), {}).setdefault(outcome, []).append(step)
        rows = [("weights", "count", "before", "after", "format")]
        for label, outcomes in families.items():
            whole = Plan(step for steps in outcomes.values() for step in steps)
            for (format, reason), steps in outcomes.items():
                part = Plan(steps)
                rows.append(part._row(repr(label)[1:-1], format + which_members(part, whole) + reason))
        saved = f"saves {1 - self.bytes_after / self.bytes_before:.0%}" if self.bytes_before else ""
        rows.append(self._row("all", saved))
        width = max(len(row[0]) for row in rows)
        return "\n".join("{:{width}}  {:>5}  {:>9}  {:>9}  {}".format(*row, width=width) for row in rows)

    def _row(self, name: str, outcome: str) -> tuple[str, str, str, str, str]:
        return name, str(len(self)), readable_size(self.bytes_before), readable_size(self.bytes_after), outcome


def make_plan(
    weights: Iterable[Weight], format: Formats, *, skip: Iterable[str] | None = None, for_files: bool = False
) -> Plan:
    """Decides which format each weight gets. Every conversion in jaxq calls it, and so can one of your own.

    A pattern is some whole parts of a dotted name, or a glob of them. One that matches nothing gives a warning.

    Args:
        weights: What is known of them. Those of fewer than two axes only show that a pattern matches something.
        format: A name, a `Format`, or a mapping from patterns to either or to None, in which the first match wins.
            A head or a router takes a format from it only if the pattern ends in its own name.
        skip: Patterns of the modules to leave. They replace the default: embeddings, heads and routers.
        for_files: Also leaves matrices whose rows are not whole blocks, since no checkpoint dialect holds those.

    Example:
        ```python
        weights = [jaxq.plan.Weight(name, (64, 64), 2) for name in ("up_proj.weight", "lm_head.weight")]
        plan = jaxq.plan.make_plan(weights, "nvfp4")
        assert (list(plan.formats), plan["lm_head.weight"].format) == (["up_proj.weight"], None)
        ```
    """
    weights = list(weights)
    formats = format if isinstance(format, Mapping) else {"*": get_format(format)}
    choices = {pattern: None if each is None else get_format(each) for pattern, each in formats.items()}
    skipped = None if skip is None else [skip] if isinstance(skip, str) else list(skip)
    for pattern in (*(skipped or ()), *choices):
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern is {pattern!r}; give whole parts of a dotted name, or a glob of them")
    if unmatched := [each for each in (*_own(skipped), *choices) if each != "*" and not matches_any(each, weights)]:
        names = ", ".join(map(repr, unmatched))
        warnings.warn(f"{names} matches no module; give whole parts of a dotted name, or a glob", stacklevel=3)
    shapes = {weight.module: weight.shape for weight in weights}

    def decide(weight: Weight) -> Step:
        pattern = _first_match(weight, choices)
        chosen = None if pattern is None else choices[pattern]
        own_names = {name.rpartition(".")[2] for name in (weight.module, *weight.aliases)}
        is_named = pattern is not None and pattern.rpartition(".")[2] in own_names
        if skipped is not None:
            reason = (match := _first_match(weight, skipped)) and f"matches {match}"
        else:
            reason = None if is_named else _default_reason(weight, shapes)
        if reason := weight.obstacle or reason:
            return Step(weight, None, reason)
        if chosen is None:
            return Step(weight, None, "no pattern matches it" if pattern is None else f"matches {pattern}")
        group = (chosen.block[1] or 1) if chosen.block[0] == 1 else 1
        if for_files and weight.matrices[2] % group:
            return Step(weight, None, f"rows are not whole groups of {group}")
        return Step(weight, chosen)

    return Plan(decide(each) for each in weights if len(each.shape) > 1)


def matches_any(pattern: str, weights: Iterable[Weight]) -> bool:
    return any(_first_match(weight, [pattern]) for weight in weights)


def readable_size(nbytes: int) -> str:
    unit, name = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if nbytes >= each[0] or each[0] == 1e3)
    return f"{nbytes / unit:.1f} {name}"


def _own(skip: list[str] | None) -> list[str]:
    """Without the patterns that were copied from a default, of which few are in any one model."""
    patterns = skip or []
    defaults = NOT_QUANTIZED if {*NOT_QUANTIZED} <= {*patterns} else ()
    return [each for each in patterns if each not in (*defaults, "lm_head")]


def _first_match(weight: Weight, patterns: Iterable[str]) -> str | None:
    names = weight.spellings
    return next((each for each in patterns if each == "*" or any(is_skipped(name, each) for name in names)), None)


def _default_reason(weight: Weight, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    if weight.role or weight.stacking:
        return weight.role
    parent, dot, last = weight.module.rpartition(".")
    is_swiglu_gate = last == "gate" and weight.shape == shapes.get(f"{parent}{dot}up")
    module = f"{parent}{dot}gate_proj" if is_swiglu_gate else weight.module
    if not weight.is_product and (guess := next((each for each in NOT_QUANTIZED if is_skipped(module, each)), None)):
        return f"matches {guess}"
    return next((reason for reason, ends in SENSITIVE.items() if any(ends_with(module, each) for each in ends)), None)
