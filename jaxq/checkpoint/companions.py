"""What travels with a model's weights: its configs, tokenizer and licence, and never its code."""

import fnmatch
import json
from collections.abc import Iterable
from pathlib import Path

from jaxq.checkpoint.errors import CheckpointError
from jaxq.checkpoint.location import CONFIG, GPTQ_CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, is_present, stays_inside

PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*")
CODE = ("*.py", "*.pyc")
_MODULES = "modules.json"  # Where sentence-transformers lists the folders of a model's further layers.
# Those that surely belong to one model. Any other may be the user's own notes or results.
_OF_ONE_MODEL = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "*.tiktoken"),
    *("tokenizer.model", "spiece.model", "sentencepiece*.model", "spm.model", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "*processor_config.json"),
    *("adapter_config.json", "config_sentence_transformers.json", "sentence_*_config.json", _MODULES),
    *(MISTRAL_CONFIG, GPTQ_CONFIG, "LICENSE", "LICENSE.*"),
)


def companions_of(folder: Path) -> list[str]:
    """The files that a converted copy needs, relative to the folder."""
    beside = [
        name
        for name in _matching(folder, PATTERNS)
        if name not in (CONFIG, MODELOPT_CONFIG, GPTQ_CONFIG) and not name.endswith(".index.json")
    ]
    return [name for name in (*beside, *_module_files(folder)) if is_present(folder / name)]


def stale_companions(folder: Path) -> list[str]:
    """The files that would be taken for another model's own, if its weights replaced the folder's."""
    try:
        modules = _module_files(folder)
    except CheckpointError:  # A damaged checkpoint can be replaced too.
        modules = []
    return [*_matching(folder, _OF_ONE_MODEL), *modules]


def module_folders(folder: Path) -> list[str]:
    if not is_present(folder / _MODULES):
        return []
    try:
        paths = [module["path"] for module in json.loads((folder / _MODULES).read_bytes())]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{folder / _MODULES} must list modules, each with a path: {error}") from error
    if outside := [path for path in paths if not stays_inside(path)]:
        raise CheckpointError(f"{folder / _MODULES} names {outside[0]!r}, which is outside its folder")
    return [path for path in paths if Path(path).parts]


def _module_files(folder: Path) -> list[str]:
    files = {file for module in module_folders(folder) for file in (folder / module).rglob("*") if not file.is_dir()}
    return sorted(file.relative_to(folder).as_posix() for file in files if not _matches(file.name, CODE))


def _matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    return sorted(file.name for file in folder.iterdir() if _matches(file.name, patterns) and not file.is_dir())


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
