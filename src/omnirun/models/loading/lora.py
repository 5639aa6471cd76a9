"""Reads a PEFT LoRA adapter, finds the tensors that it changes, and merges it into them."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import msgspec
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.loading.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from omnirun.models.loading.tensor_file import in_memory
from omnirun.models.loading.weights import open_safetensors, why_unreadable
from omnirun.system import disk_cache
from omnirun.system.checking import Positive

Shapes = Mapping[str, tuple[int, ...]]
Ties = Collection[tuple[str, str]]  # pairs of names for one tensor

_MERGE_IT = "Merge it with peft's merge_and_unload, save the result, and give that as model.path."
# Options of adapter_config.json that are refused when they are set, and what to do instead.
_REFUSED_OPTIONS = {
    "alora_invocation_tokens": "An aLoRA acts on only some positions, so it cannot be merged.",
    "arrow_config": "Arrow chooses adapters for each token, so it cannot be merged.",
    "kasa_config": _MERGE_IT,
    "layer_replication": _MERGE_IT,
    "monteclora_config": _MERGE_IT,
    "target_parameters": _MERGE_IT,
    "trainable_token_indices": _MERGE_IT,
    "use_bdlora": _MERGE_IT,
    "use_qalora": _MERGE_IT,
    "velora_config": _MERGE_IT,
}
# Other values of init_lora_weights, such as PiSSA's, rewrite the base's weights before training begins.
_INITS_THAT_KEEP_THE_BASE = {"gaussian", "eva", "orthogonal", "mica", "nora"}
# By the end of a name in the adapter's file: the module's tensor that it changes, and its field of `Change`.
_LORA_PARTS = {
    "lora_A.weight": ("weight", "a"),
    "lora_B.weight": ("weight", "b"),
    "lora_embedding_A": ("weight", "a"),
    "lora_embedding_B": ("weight", "b"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "lora_B.bias": ("bias", "offset"),
}


@attrs.frozen(kw_only=True)
class LoraConfig:
    """adapter_config.json"""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # the base's
    r: Positive = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Positive] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None


@attrs.define(kw_only=True)
class Change:
    """What an adapter does to one of a model's tensors: it may replace it, and may add to the result."""

    own: Tensor | None = None  # a replacement, such as one from modules_to_save
    shared: Tensor | None = None  # a replacement that PEFT loads in place, and that so reaches a tied tensor too
    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    magnitude: Tensor | None = None  # [outputs]: DoRA's norm for each output's weights
    offset: Tensor | None = None  # [outputs]: the bias of `b`
    scale: float = 1.0
    transposed: bool = False  # the tensor is [inputs, outputs], as an embedding table and GPT-2's matrices are

    @property
    def replacement(self) -> Tensor | None:
        return self.shared if self.own is None else self.own

    def shapes(self) -> set[tuple[int, ...]]:
        """The shape that each of its parts implies for the tensor. They agree if the change is sound."""
        shapes = {tuple(part.shape) for part in (self.replacement, self.offset) if part is not None}
        if self.a is not None and self.b is not None:
            shape = len(self.b), self.a.shape[1]
            shapes.add(shape[::-1] if self.transposed else shape)
        return shapes

    def is_untrained(self, base: Tensor) -> bool:
        """Whether it is still as PEFT made it, and so leaves `base` as it is."""
        if self.replacement is not None and not torch.equal(self.replacement, base.to(self.replacement.dtype)):
            return False
        return not any(part is not None and part.any() for part in (self.b, self.offset))

    def apply(self, base: Tensor) -> Tensor:
        """Sums are made and returned in float32, since bfloat16 would round much of a small update away."""
        if self.replacement is not None:
            base = self.replacement
        if self.offset is not None:
            return base.float() + self.scale * self.offset.float()
        if self.a is None or self.b is None:
            return base
        merged = base.to(torch.float32, copy=True)
        matrix = merged.T if self.transposed else merged  # [outputs, inputs], a view
        matrix.addmm_(self.b.float(), self.a.float(), alpha=self.scale)
        if self.magnitude is not None:
            factors = self.magnitude.float() / matrix.norm(dim=1)  # [outputs]
            matrix.mul_(factors[:, None])
        return merged


class Adapter:
    """A folder that PEFT saved a LoRA in. The constructor reads only its config, and refuses what cannot be merged.

    name: The folder or hub id, as the user gave it.
    is_matched: Whether it was matched to a model's tensors. A loader that reads the files by itself leaves it out.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.config = _read_config(folder / ADAPTER_CONFIG)
        self.is_matched = False

    @property
    def version(self) -> str:
        """A cache key that changes whenever the merged tensors would."""
        return disk_cache.key(self.config, disk_cache.file_version(self.weights_file()))

    def merger(
        self, shapes: Shapes, ties: Ties = (), rename: Callable[[str], str] = str
    ) -> Callable[[str, Tensor], Tensor]:
        """A function from a tensor's name and base value to its merged value. The arguments are those of `match`.

        The function never writes to its argument, and returns that very object if the adapter leaves it alone.
        """
        changes = self.match(shapes, ties, rename)
        return lambda name, base: changes[name].apply(base) if name in changes else base

    def match(self, shapes: Shapes, ties: Ties = (), rename: Callable[[str], str] = str) -> dict[str, Change]:
        """The changes, by the model's names. Raises ConfigError unless each has exactly one place in the model.

        `shapes` has all of the model's tensors, tied ones under both names. `ties` says which those are. `rename` turns
        the full name that a tensor had while the adapter was trained into its name in `shapes`.
        """
        changes = self._place(self.read_changes(), shapes, rename)
        for pair in ties:
            for name, twin in pair, pair[::-1]:
                if name in changes and changes[name].shared is not None:
                    changes.setdefault(twin, Change()).shared = changes[name].shared
        self.is_matched = True
        return changes

    def read_changes(self) -> dict[str, Change]:
        """The changes, by the names that their tensors have in the module that PEFT was given."""
        path = self.weights_file()
        tensors = open_safetensors(path)
        if not tensors:
            raise ConfigError(f"{path} holds no tensors. Save the adapter again, with its weights gathered.")
        fields: dict[str, dict[str, Any]] = {}
        for key, tensor in tensors.items():
            name, field = _parse(key)
            fields.setdefault(name, {})[field] = in_memory(tensor)
            if ".lora_embedding_" in key:
                fields[name]["transposed"] = True
        return {name: self._scaled(name, Change(**given)) for name, given in fields.items()}

    def weights_file(self) -> Path:
        path = self.folder / ADAPTER_WEIGHTS
        if not path.exists():
            raise ConfigError(
                f"the adapter '{self.name}' has no {ADAPTER_WEIGHTS}. If it has adapter_model.bin, which is not read, "
                "load it with peft and call save_pretrained."
            )
        return path

    def _scaled(self, name: str, change: Change) -> Change:
        """Give a change the scale that the config sets for its module, and check that its LoRA is whole."""
        config = self.config
        module = name.rpartition(".")[0]
        rank = _by_pattern(config.rank_pattern, module, config.r)
        alpha = _by_pattern(config.alpha_pattern, module, config.lora_alpha)
        change.scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)

        a, b, magnitude = change.a, change.b, change.magnitude
        if a is None and b is None and magnitude is None:
            return change
        if a is None or b is None:
            problem = "lacks its lora_A or its lora_B"
        elif a.dim() != 2 or b.dim() != 2:
            problem = "is not that of a linear layer or an embedding"
        elif len(a) != rank or b.shape[1] != rank:
            problem = f"has shapes {list(a.shape)} and {list(b.shape)}, but {ADAPTER_CONFIG} gives it rank {rank}"
        elif bool(config.use_dora) != (magnitude is not None):
            problem = f"does not agree with use_dora in {ADAPTER_CONFIG}"
        elif magnitude is not None and magnitude.shape != (len(b),):
            problem = f"has {len(b)} outputs, but DoRA magnitudes of shape {list(magnitude.shape)}"
        else:
            return change
        raise ConfigError(f"in the adapter '{self.name}', the LoRA of {module} {problem}.")

    def _place(self, changes: dict[str, Change], shapes: Shapes, rename: Callable[[str], str]) -> dict[str, Change]:
        """Find the submodule that the adapter was trained on, by names and shapes, and put its name before all."""
        transposed = _conv1d_weights(shapes)

        def under(prefix: str) -> dict[str, Change]:
            placed = {rename(prefix + name): change for name, change in changes.items()}
            return placed | {name: attrs.evolve(placed[name], transposed=True) for name in transposed & placed.keys()}

        # The candidates are the model itself, and then each submodule that has the adapter's first tensor.
        first = min(changes)
        submodules = {name[: dot.end()] for name in shapes for dot in re.finditer(r"\.", name)}
        by_target = {rename(prefix + first): prefix for prefix in sorted(submodules)}  # A tensor may have two names.
        prefixes = ["", *(prefix for target, prefix in by_target.items() if target in shapes)]
        misfits = {prefix: _misfits(under(prefix), shapes) for prefix in prefixes}
        fitting = [prefix for prefix in prefixes if not misfits[prefix]]
        if not fitting:
            nearest = min(prefixes, key=lambda prefix: (len(under(prefix).keys() - shapes), len(misfits[prefix])))
            raise ConfigError(f"the adapter '{self.name}' does not fit this model: {misfits[nearest][0]}")
        if fitting[0] and len(fitting) > 1:
            raise ConfigError(
                f"the adapter '{self.name}' was trained on a part of the model, and it is ambiguous which: it fits "
                f"{' and '.join(prefix[:-1] for prefix in fitting)}. In {ADAPTER_WEIGHTS}, put the right one after "
                "'base_model.model.' in each name."
            )
        return under(fitting[0])


def _read_config(path: Path) -> LoraConfig:
    try:
        options = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        _refuse_unsupported(path, options)
        config = msgspec.convert(options, LoraConfig)
        for patterns in config.rank_pattern, config.alpha_pattern:
            for pattern in patterns or ():
                re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise ConfigError(f"{path} is not a valid LoRA config: {error}.") from None
    except ConfigError:
        raise
    except (ValueError, OSError) as error:
        raise ConfigError(why_unreadable(path, error)) from None
    return config


def _refuse_unsupported(path: Path, options: dict[str, Any]) -> None:
    if (kind := options.get("peft_type")) != "LORA":
        raise ConfigError(f'{path} has peft_type {json.dumps(kind)}, and only PEFT\'s "LORA" is supported.')
    for option, advice in _REFUSED_OPTIONS.items():
        if options.get(option):
            raise ConfigError(f"{path} sets {option}, which is not supported. {advice}")
    init = options.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise ConfigError(f"{path} has init_lora_weights={init}, which changes the base's weights too. {_MERGE_IT}")


def _parse(key: str) -> tuple[str, str]:
    """From a name in the adapter's file to that of the tensor that it changes, and its field of `Change`."""
    name = key.removeprefix("base_model.model.")
    for suffix, (parameter, field) in _LORA_PARTS.items():
        if name.endswith(f".{suffix}"):
            return name.removesuffix(suffix) + parameter, field
    for wrapper in ".base_layer.", ".original_module.":
        if wrapper in name:
            return name.replace(wrapper, "."), "shared"
    return re.sub(r"\.modules_to_save(\.default)?\.", ".", name), "own"


def _by_pattern(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name decides."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _conv1d_weights(shapes: Shapes) -> set[str]:
    """The matrices that are stored as [inputs, outputs], as transformers' Conv1D stores GPT-2's.

    PEFT goes by each layer's class, so the one fan_in_fan_out that it saves is right only for the last layer that it
    wrapped. A Conv1D shows in its bias, which is as long as its rows. A square one is known by the company it keeps.
    """
    matrices = {name: shape for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    found = {name for name, shape in matrices.items() if shapes.get(name.removesuffix("weight") + "bias") == shape[1:]}
    any_oblong = any(matrices[name][0] != matrices[name][1] for name in found)
    return found if any_oblong else set()


def _misfits(changes: Mapping[str, Change], shapes: Shapes) -> list[str]:
    """A sentence for each change that has no tensor of its name and shape."""
    problems = []
    for name, change in changes.items():
        if name not in shapes:
            problems.append(f"it changes {name}, which the model lacks. Give the model that it was trained on.")
        elif wrong := change.shapes() - {tuple(shapes[name])}:
            shape = min(wrong)
            is_vocabulary = re.search("embed|lm_head|wte", name) and shape[1:] == tuple(shapes[name][1:])
            advice = "Give the model that it was trained on."
            if is_vocabulary:
                advice = f"A resized vocabulary is not supported. {_MERGE_IT}"
            problems.append(f"it has {name} as {list(shape)}, and the model as {list(shapes[name])}. {advice}")
    return problems
