"""The bits that a checkpoint gives each of its matrices, and its KV."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kvstore.analysis.plan.config import Config

_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_MAX_PATTERNS, _MAX_REPEATS, _MAX_GROUPS = 2048, 4, 16
# Each value has 4 bits, and 16 values share a scale of 8 bits.
_NVFP4_BITS = 4.5


class Format(NamedTuple):
    """How one matrix is stored: its bits for each weight, with its scales, and if they are FP8."""

    bits: float
    is_fp8: bool = False


class _Modules:
    """The modules that a list names: by a part of their path, a glob, or `re:` and a pattern."""

    def __init__(self, listed: Iterable[object]) -> None:
        self._names: set[str] = set()
        patterns: set[str] = set()
        for entry in (str(each).lower() for each in listed):
            if entry.startswith("re:"):
                patterns.add(_bounded(entry.removeprefix("re:")))
            elif "*" in entry:
                patterns.add(fnmatch.translate(entry.rstrip("*") + "*"))
            else:
                # One expert stands for all of its layer.
                self._names.add(re.sub(r"\.experts\.\d.*", ".experts", entry))
        if len(patterns) > _MAX_PATTERNS:
            raise ValueError(f"its quantization_config has over {_MAX_PATTERNS:,} patterns")
        try:
            self._pattern = re.compile("|".join(f"(?:{each})" for each in patterns) or "$^")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"its quantization_config has a bad pattern: {error}") from None

    def has_any(self, paths: Sequence[str]) -> bool:
        if any(map(self._pattern.match, paths)):
            return True
        for parts in (path.split(".") for path in paths if self._names):
            starts = (".".join(parts[:end]) for end in range(2, len(parts)))
            ends = (".".join(parts[start:]) for start in range(len(parts)))
            if not self._names.isdisjoint((*parts, *starts, *ends)):
                return True
        return False


class Quantisation:
    """A checkpoint's quantization_config, which `read_model` asks about each matrix."""

    def __init__(self, config: Config, plain_bytes: int) -> None:
        self._scheme = scheme = config.nested("quantization_config")
        self._plain = self._usual = Format(8 * plain_bytes)
        self._of_experts: Format | None = None
        # The first rule that names a module holds for it.
        excluded = [each for name in _EXCLUSIONS for each in scheme.items(name) or ()]
        self._rules = [(_Modules(excluded), self._plain)] if excluded else []
        if listed := scheme.table("quantized_layers"):
            self._add_listed(listed)
        elif groups := scheme.table("config_groups"):
            self._add_groups(groups)
        elif str(scheme.get("quant_method")).lower() == "mxfp4":
            self._of_experts = _format(scheme)
        elif scheme.settings:
            self._usual = _format(scheme)
        if len(self._rules) > _MAX_GROUPS:
            raise ValueError(f"its quantization_config has over {_MAX_GROUPS} formats")
        if scheme.settings and str(config.get("expert_dtype")).lower() == "fp4":
            self._of_experts = Format(4.25)

    @property
    def unread_settings(self) -> list[str]:
        names = ("dynamic", "modules_in_block_to_quantize", "llm_int8_skip_modules")
        return [name for name in names if self._scheme.get(name)]

    def of_matrix(self, layer: int, modules: Sequence[str], matrix: str) -> Format:
        """`modules` are the names that the matrix's parent may have in a checkpoint."""
        roots = ("model", "language_model.model", "model.language_model", "backbone")
        paths = [f"{root}.layers.{layer}.{name}.{matrix}" for root in roots for name in modules]
        for named, stored_as in self._rules:
            if named.has_any(paths):
                return stored_as
        return (matrix.startswith("experts") and self._of_experts) or self._usual

    def kv_value_bytes(self) -> float | None:
        """Returns the size that the checkpoint asks for, which vLLM then uses."""
        match declared := self._scheme.get("kv_cache_scheme", "kv_cache_quant_algo"):
            case None:
                return None
            case {"num_bits": 8, "type": "float"}:
                return 1
            case str() if declared.lower().startswith("fp8"):
                return 1
            case {"num_bits": 4, "type": "float"}:
                return _NVFP4_BITS / 8
            case str() if declared.lower() == "nvfp4":
                return _NVFP4_BITS / 8
        raise ValueError(
            f"its KV is quantised as {declared!r:.60}, which plan cannot count: give --kv-dtype"
        )

    def _add_listed(self, listed: dict[str, Any]) -> None:
        """ModelOpt's mixed precision names every quantised module."""
        names: dict[Format, list[str]] = {}
        table = Config(listed, "")
        for name in listed:
            names.setdefault(_format(table.nested(name)), []).append(name)
        self._rules += [(_Modules(each), stored_as) for stored_as, each in names.items()]

    def _add_groups(self, groups: dict[str, Any]) -> None:
        for group in map(Config(groups, "").nested, groups):
            weights, targets = group.nested("weights"), group.items("targets") or ["Linear"]
            stored_as = _format(weights) if weights.settings else self._plain
            if "linear" in (str(each).lower() for each in targets):
                self._usual = stored_as
            else:
                self._rules.append((_Modules(targets), stored_as))


def _format(scheme: Config) -> Format:
    method = str(scheme.get("quant_algo", "quant_method") or "").lower()
    named_bits = 4 if "fp4" in method or scheme.flag("load_in_4bit") else 0
    named_bits = named_bits or 8 * ("fp8" in method or scheme.flag("load_in_8bit"))
    if not (bits := scheme.number("bits", "num_bits", "w_bit", default=named_bits, most=32)):
        raise ValueError(f"its quantization_config, {method!r:.40}, does not say how many bits")
    is_float = "fp" in method or str(scheme.get("type")).lower() == "float"
    # A group of weights shares one scale. A size of -1 means a whole row.
    group = 32 if "mxfp" in method else 16 if "nvfp4" in method else 0
    if str(scheme.get("group_size")) != "-1":
        group = scheme.number("group_size", default=group)
    scale_bits = (8 if is_float else 16) / group if group else 0
    return Format(bits + scale_bits, is_float and bits == 8)


def _bounded(pattern: str) -> str:
    """Refuses a pattern whose matching could take very long, as a config may be anyone's."""
    repeats = len(re.findall(r"[*+{?]", pattern))
    groups = pattern.count("(")
    if max(repeats, groups) > _MAX_REPEATS or re.search(r"\)[*+{]", pattern):
        raise ValueError(f"its quantization_config has the pattern {pattern!r:.60}, too involved")
    return pattern
