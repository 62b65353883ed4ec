"""compressed-tensors: `weight` or `weight_packed` beside `weight_scale`. NVFP4's global scales divide."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxq.checkpoint import int4
from jaxq.checkpoint.entries import Entry, Factor, Scheme
from jaxq.checkpoint.location import Json
from jaxq.checkpoint.matching import packed, partner
from jaxq.checkpoint.shards import Stored
from jaxq.formats.dtypes import E2M1, E4M3, E8M0, F32, INT4, WIDE_DTYPES
from jaxq.formats.format import FORMATS, Format, format_with
from jaxq.formats.qarray import QArray

# By element and scale type.
_CONTAINERS = {
    (E4M3, F32): "float-quantized",
    (E4M3, E8M0): "mxfp8-quantized",
    (E2M1, E8M0): "mxfp4-pack-quantized",
    (E2M1, E4M3): "nvfp4-pack-quantized",
    **{(INT4, each): "pack-quantized" for each in WIDE_DTYPES},
}
_ELEMENTS = {("float", 8): E4M3, ("float", 4): E2M1, ("int", 4): INT4}
_WITHOUT_CONFIG = ("fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
_CACHE_SCALE = re.compile(r"(?P<attention>.*?)(\.[kv]_proj)?\.(?P<kind>[kv]_scale)")


def entries(tensors: Mapping[str, Stored], settings: Json) -> Iterator[Entry]:
    formats = list(_configured_formats(settings)) if settings else [FORMATS[name] for name in _WITHOUT_CONFIG]
    for name, codes in tensors.items():
        weight, last = name.removesuffix("_packed"), name.rpartition(".")[2]
        if last == "weight_packed" and codes.dtype == np.int32:
            yield _int4(tensors, codes, weight, formats if settings else None)
        elif last == "weight_packed" or (last == "weight" and f"{name}_scale" in tensors):
            scales = partner(tensors, codes, f"{weight}_scale")
            divisor = partner(tensors, codes, f"{weight}_global_scale") if scales.dtype == E4M3 else None
            yield packed(weight, codes, scales, formats, Factor(weight, divisor, divides=True) if divisor else None)


def objection(format: Format, shape: tuple[int, ...]) -> str | None:
    if (format.element, format.scale_dtype) not in _CONTAINERS or (
        not format.has_wide_scales and format.block != (1, 16 if format.two_level else 32)
    ):
        return f"holds only {', '.join(_WITHOUT_CONFIG)}, int4_1x32, int4_1x128"
    if format.element == INT4 and (format.block[0] != 1 or shape[-1] % 8):
        return "needs INT4 in groups within a row, and rows of whole words of 8"
    if format.block[0] == 1 and shape[-1] % (format.block[1] or 1):
        return f"needs rows of whole groups of {format.block[1]}"
    return None


def stored(q: QArray, input_scale: np.ndarray | None) -> dict[str, np.ndarray]:
    scales = np.asarray(q.scales).reshape(1) if q.format.per_tensor else np.asarray(q.scales)
    tensors = {
        "weight_packed" if q.format.element == E2M1 else "weight": np.asarray(q.codes),
        "weight_scale": scales.view(np.uint8) if scales.dtype == E8M0 else scales,
    }
    if q.format.element == INT4:
        tensors |= {"weight_packed": int4.as_words(tensors.pop("weight")), "weight_shape": np.array(q.shape, np.int64)}
    if q.format.two_level:
        tensors["weight_global_scale"] = _divisor(1 if q.global_scale is None else q.global_scale)
    if input_scale is not None:
        tensors |= (
            {"input_global_scale": _divisor(input_scale)}
            if q.format.two_level
            else {"input_scale": input_scale.reshape(1)}
        )
    return tensors


def describe(schemes: Mapping[str, Scheme], unquantized: Sequence[str]) -> Json:
    modules: dict[Scheme, list[str]] = {}
    for module, scheme in schemes.items():
        stored_as = format_with(scheme.format.element, scheme.format.block, scheme.format.scale_dtype)
        modules.setdefault(scheme._replace(format=stored_as), []).append(module)
    groups = {
        f"group_{index}": {
            "targets": ["Linear"] if len(modules) == 1 else names,
            "format": _CONTAINERS[format.element, format.scale_dtype],
            "weights": _arguments(format),
            "input_activations": _static_activations(format) if is_static else _dynamic_activations(act_format),
        }
        for index, ((format, is_static, act_format), names) in enumerate(modules.items())
    }
    containers = {_CONTAINERS[each.format.element, each.format.scale_dtype] for each in modules}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(containers) > 1 else next(iter(containers), "dense"),
        "quantization_status": "compressed",
        "ignore": list(unquantized),
        "config_groups": groups,
    }


class CacheScales:
    """The KV cache's static scales among a model's tensors. Readers ignore them unless the config has their scheme."""

    def __init__(self, config: Json) -> None:
        settings = config.get("quantization_config")
        self._scheme = settings.get("kv_cache_scheme") if isinstance(settings, Mapping) else None
        self._scales: dict[str, np.ndarray] = {}
        self._stored_names: set[str] = set()

    @property
    def was_declared(self) -> bool:
        return bool(self._scheme)

    def note(self, name: str, value: np.ndarray) -> None:
        if match := _CACHE_SCALE.fullmatch(name):
            spelling = f"{match['attention']}.{match['kind']}"
            if name == spelling or spelling not in self._scales:
                self._scales[spelling] = value
            self._stored_names.add(name)

    def settings(self) -> Json:
        """The scheme that they came with. Without one, single numbers are for FP8, as in every dialect.

        Given a scheme, transformers refuses a scalar where it wants shape [1].
        """
        are_single = all(each.shape == (1,) for each in (self._scales | self.respelled()).values())
        if not self._scales or not (isinstance(self._scheme, Mapping) or (are_single and not self._scheme)):
            return {}
        return {"kv_cache_scheme": _arguments(FORMATS["fp8"]) | dict(self._scheme or {})}

    def respelled(self) -> dict[str, np.ndarray]:
        """Those that ModelOpt keeps on a projection, under the attention's name, where this dialect's readers look."""
        return {name: each.reshape(-1) for name, each in self._scales.items() if name not in self._stored_names}


def _int4(tensors: Mapping[str, Stored], words: Stored, weight: str, configured: Sequence[Format] | None) -> Entry:
    """int32 words hold INT8 too. The config tells which, or else `weight_shape`."""
    scales, shape = (partner(tensors, words, f"{weight}_{each}") for each in ("scale", "shape"))
    groups = {each.block[1] for each in configured or () if each.element == INT4}
    if configured is not None and not groups:
        raise words.error("holds int32 words, but the config has no INT4 weights")
    entry = int4.weight(weight, words, scales, next(iter(groups)) if len(groups) == 1 else None, shape)
    is_told = configured is not None and entry.shape[1] % (entry.format.block[1] or 1) == 0 and scales.shape[1] > 1
    if not is_told and (stated := tuple(shape.read().ravel().tolist())) != entry.shape:
        raise shape.error(f"is {stated}, but {words.name!r} holds INT4 of shape {entry.shape}")
    return entry


def _configured_formats(settings: Json) -> Iterator[Format]:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense" or settings.get("transform_config"):
        raise NotImplementedError("weights that are stored sparse or rotated (sparsity_config, transform_config)")
    for name, group in (settings.get("config_groups") or {}).items():
        if not (weights := group.get("weights")):
            continue
        kind = weights.get("type"), weights.get("num_bits")
        if kind not in _ELEMENTS:
            raise NotImplementedError(f"{name}'s {kind[1]!r}-bit {kind[0]} weights; it reads FP8, FP4 and INT4")
        if not weights.get("symmetric", True):
            raise NotImplementedError(f"{name}'s zero points (symmetric is false); it reads symmetric weights")
        if weights.get("actorder") in ("group", "dynamic", True):
            raise NotImplementedError(f"{name}'s column order (actorder); it reads weights whose groups are runs")
        blocks = {"tensor": (None, None), "channel": (1, None), "block": weights.get("block_structure")}
        block = blocks.get(weights["strategy"], (1, weights.get("group_size")))
        element, is_grouped = _ELEMENTS[kind], weights["strategy"] not in blocks
        if element == INT4 and not is_grouped:
            if block != (1, None):
                raise NotImplementedError(f"{name}'s INT4 with a scale for each {weights['strategy']}")
            block = 1, 128  # `int4.weight` repeats a row's scale.
        yield from (
            format_with(element, block, scale)
            for each, scale in _CONTAINERS
            if each == element and (is_grouped or scale == F32)
        )


def _arguments(format: Format) -> Json:
    rows, columns = format.block
    kind, bits = next(kind for kind, element in _ELEMENTS.items() if element == format.element)
    arguments: Json = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}
    if not format.has_wide_scales:
        arguments["scale_dtype"] = "torch.float8_e4m3fn" if format.two_level else "torch.uint8"
    if columns is None:
        return arguments | {"strategy": "tensor" if rows is None else "channel"}
    if rows == 1:
        return arguments | {"strategy": "tensor_group" if format.two_level else "group", "group_size": columns}
    return arguments | {"strategy": "block", "block_structure": [rows, columns]}


def _static_activations(format: Format) -> Json:
    static = _arguments(format) | {"dynamic": "local"} if format.two_level else _arguments(FORMATS["fp8"])
    return static | {"observer": "static_minmax"}


def _dynamic_activations(format: Format | None) -> Json | None:
    """None for a format that the dialect cannot name. Its NVFP4 needs a static global scale."""
    if (
        format is None
        or format.two_level
        or format.block[0] not in (1, None)
        or objection(format, (0, 0))
        or format.element == INT4
    ):
        return None
    arguments = _arguments(format) | {"dynamic": True}
    return arguments | {"strategy": "token"} if arguments["strategy"] == "channel" else arguments


def _divisor(factor: ArrayLike) -> np.ndarray:
    """Of shape [1]: with shape [], the library's reader divides in bf16."""
    return 1 / np.asarray(factor, F32).reshape(1)
