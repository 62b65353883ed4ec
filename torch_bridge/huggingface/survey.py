"""Tells the plan what transformers knows of a checkpoint's tensors."""

import dataclasses
import warnings

import transformers
from torch import nn

import jaxq
from torch_bridge.huggingface.names import Names, Target
from torch_bridge.huggingface.skeleton import config_of, declared_class, default_skeleton, skeleton
from torch_bridge.huggingface.stored import PROJECTIONS
from torch_bridge.nn.survey import Weight, weights_of


def survey_files(checkpoint: jaxq.Checkpoint, weights: list[Weight]) -> tuple[list[Weight], list[str]]:
    """The weights, as far as it has their model, and the linear layers that have no tensor in the files."""
    if checkpoint.config["model_type"] not in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118 - it is no dict.
        return weights, []
    try:
        config = config_of(checkpoint)
        declared = declared_class(config)
        model = skeleton(declared, config) if declared else default_skeleton(checkpoint, config)
    except Exception as error:  # A model's own code may raise anything.
        warnings.warn(f"transformers cannot build this model, so its tensors' names must tell: {error}", stacklevel=2)
        return weights, []
    known, names = {each.name: each for each in weights_of(model)}, Names(model, model.state_dict())
    targets = {each.name: names.target(each.name) for each in weights}
    stored = {target.name for target in targets.values() if target}
    layers = [name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)]
    refined = [
        _refined(each, target, known[target.name]) if (target := targets[each.name]) and target.name in known else each
        for each in weights
    ]
    return refined, [name for name in layers if f"{name}.weight" not in stored]


def _as_numbered(matrix: str, stack: Weight) -> str:
    """Under the model's name for the experts, and the usual one for the projection."""
    *_, number, projection = matrix.split(".")
    usual = dict(zip(*PROJECTIONS[::-1], strict=True)).get(projection, projection)
    return f"{stack.name.rpartition('.')[0]}.{number}.{usual}"


def _refined(weight: Weight, target: Target, known: Weight) -> Weight:
    if known.module != weight.module:
        weight = dataclasses.replace(weight, aliases=(known.module,))
    if len(weight.shape) == 2 and len(known.shape) == 3:  # One expert's matrix.
        return dataclasses.replace(weight, is_product=True, aliases=(_as_numbered(weight.module, known),))
    if weight.stacking or jaxq.plan.stack_of(weight.name):
        if not known.stacking or sorted(known.shape) != sorted(weight.shape):
            return dataclasses.replace(weight, obstacle=known.obstacle or weight.obstacle, stacking=None)
        is_transposed = weight.stacking.is_transposed if weight.stacking else known.stacking.is_transposed
        return dataclasses.replace(weight, stacking=known.stacking._replace(is_transposed=is_transposed), obstacle=None)
    if weight.obstacle or len(known.shape) < 2:
        return weight
    if target.is_converted:
        return dataclasses.replace(weight, obstacle="transformers rearranges it")
    facts = {key: getattr(known, key) for key in ("is_product", "is_transposed", "role", "obstacle")}
    return dataclasses.replace(weight, **facts)
