"""The layout that `save_pretrained` gives a model of transformers.

A reader builds the model from its config. We do so too, on the meta device, and ask that skeleton
what the reader will expect: it has none of the wrappers, adapters and FP8 layers of the real one.
"""

from __future__ import annotations

import copy
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import selection
from transformer_fp8._export import experts, forms, servers
from transformer_fp8._export.conversions import Conversions
from transformer_fp8._export.layout import CONFIG, GENERATION_CONFIG, Layout, write_json
from transformer_fp8._export.rehearsal import rehearse
from transformer_fp8._export.survey import Entry, Survey
from transformer_fp8._integrations.experts import llama4

# The reader looks for these anywhere in a key, and finds them in `block_inject_weight` too.
_LIKE_A_TENSORS_NAME = re.compile(r"(weight|activation_scale)(?!\w)")


def layout_of(model: nn.Module, found: Survey) -> Layout:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(model, base):
        return Layout(model, found)
    config = _config_of(model, found)
    # A user's subclass may need more than a config. Auto classes then build the one above it.
    for kind in _stock_classes(model):
        try:
            skeleton = _skeleton(kind, config)
        except TypeError:
            continue
        if list(skeleton.parameters()):
            return PretrainedLayout(model, found, config, skeleton)
    return Layout(model, found)


class PretrainedLayout(Layout):
    is_pretrained = True

    def __init__(self, model: Any, found: Survey, config: Any, skeleton: Any) -> None:
        self._model, self._config, self._skeleton = model, config, skeleton
        text_config = config.get_text_config(decoder=True)
        self.model_types = {config.model_type, text_config.model_type}
        if _head_has_come_untied(skeleton, found.entries):
            # Servers would otherwise pass over the head's own weight.
            config.tie_word_embeddings = text_config.tie_word_embeddings = False
            self._skeleton = _skeleton(type(skeleton), config)
        self._expected = self._skeleton.state_dict(keep_vars=True)

        dropped = {*(model._keys_to_ignore_on_save or ()), *self._tied_copies(found.entries)}
        self.lacking = [key for key in self._expected if key not in found.entries]
        self.extra = [
            key for key in found.entries if key not in self._expected and key not in dropped
        ]
        self._check_against_skeleton(found.entries)
        saved = {
            key: torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            for key, entry in found.entries.items()
            if key not in dropped
        }
        self._conversions = Conversions(self._skeleton, model)
        self.batches = self._conversions.batches(saved)
        on_disk = self._conversions.reverted(saved)
        self.shapes = {key: tensor.shape for key, tensor in on_disk.items()}
        disk_keys = {id(tensor): key for key, tensor in on_disk.items()}
        self.renamed = {}
        for key in (key for key in saved if key not in self.batches):
            if id(saved[key]) not in disk_keys:
                raise ValueError(f"transformers would save {key} and another tensor under one key")
            self.renamed[key] = disk_keys[id(saved[key])]
        self._saved = saved
        self._own_keys = defaultdict(list)
        for key in saved:
            self._own_keys[key.rpartition(".")[0]].append(key)

    def _tied_copies(self, entries: dict[str, Entry]) -> list[str]:
        """The keys that the reader will tie to another. One of each set stays."""
        patterns = [
            f"{name}.{pattern}" if name else pattern
            for name, module in self._skeleton.named_modules()
            for pattern in getattr(module, "_tied_weights_keys", None) or ()
        ]
        sets = defaultdict(list)
        for key in sorted(entries.keys() & self._expected.keys()):
            sets[entries[key].first_key, id(self._expected[key])].append(key)
        copies = []
        for keys in (keys for keys in sets.values() if len(keys) > 1):
            declared = [key for key in keys if any(re.search(p, key) for p in patterns)]
            copies += declared[: len(keys) - 1]
        return copies

    def _check_against_skeleton(self, entries: dict[str, Entry]) -> None:
        kind = type(self._skeleton).__name__
        for key, tensor in self._expected.items():
            if key in entries and entries[key].shape != tensor.shape:
                raise ValueError(
                    f"{key} has shape {tuple(entries[key].shape)}, but {kind} builds "
                    f"{tuple(tensor.shape)} from this config, so it could not read the export"
                )
        if self.lacking and self.extra:
            raise ValueError(
                f"the model has {self.extra[0]} and lacks {self.lacking[0]}, which {kind} builds "
                "from this config, so it could not read the export"
            )
        if type(self._skeleton) is not _stock_classes(self._model)[0]:
            return  # its own class, which we could not build, may have a place for the rest
        # A head beside the model leaves its logits as they are. A parameter inside it does not.
        children = dict(self._skeleton.named_children())
        for key in self.extra:
            if entries[key].is_parameter and key.partition(".")[0] in children:
                raise ValueError(
                    f"the model has {key}, which {kind} does not build from this config, so it "
                    "would drop that from the export. Bring the config up to date."
                )

    def converted(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._conversions.reverted(batch)

    def kept_wide(self, scale_name: str) -> dict[str, str]:
        reasons = {}
        roles = {id(layer): role for _, layer, role in selection.linear_layers(self._skeleton)}
        modules = dict(self._skeleton.named_modules(remove_duplicate=False))
        uses: dict[int, int] = defaultdict(int)
        for tensor in self._expected.values():
            uses[id(tensor)] += 1
        in_fp32 = self._skeleton._keep_in_fp32_modules or ()
        for key in (key for key in self._saved.keys() | self._expected if key.endswith(".weight")):
            name = key.removesuffix(".weight")
            module = modules.get(name)
            if key not in self._expected:
                reasons[name] = "transformers does not build it"
            elif not isinstance(module, nn.Linear):
                continue
            elif role := roles.get(id(module)):
                reasons[name] = role
            elif type(module) is not nn.Linear:
                reasons[name] = f"transformers has no FP8 layer for a {type(module).__name__}"
            elif any(re.match(entry, name) or name.endswith(entry) for entry in in_fp32):
                reasons[name] = "the model keeps it in FP32"
            elif servers.keep_wide(name):
                reasons[name] = "servers build it in high precision"
            elif _LIKE_A_TENSORS_NAME.search(name):
                reasons[name] = (
                    "transformers would take its name for a tensor's, and lose its scale"
                )
            elif uses[id(module.weight)] > 1:
                reasons[name] = "its weight is tied to another"
            elif key in self.batches:
                reasons[name] = "transformers splits, stacks or permutes it on disk"
            elif not self._conversions.finds_scale(self.renamed.get(key, key), scale_name):
                reasons[name] = "transformers renames it on disk, but would not rename its scale"
        if scale_name == forms.scale_name(forms.FP8):
            unread = (name for name, module in modules.items() if _hides_activation(module))
            reasons |= dict.fromkeys(unread, experts.NO_ACTIVATION)
        return reasons

    def expert_pieces(self, name: str, format: str) -> experts.Pieces | None:
        module = dict(self._skeleton.named_modules()).get(name)
        if module is None or selection.expert_stacks(module) is None:
            return None
        # transformers puts its own class in their place, which has the two weights and no more.
        has_more = len(module.state_dict()) > len(selection.weight_names(module))
        if has_more or not name.endswith(".experts"):
            return None
        found = {}
        for attribute in selection.weight_names(module):
            key = f"{name}.{attribute}"
            shape, pieces = self._saved[key].shape, None
            if llama4.is_experts(module) and format == forms.COMPRESSED_TENSORS:
                pieces = experts.llama_4_pieces(self.renamed[key], shape)
            elif self.batches.get(key) == (key,) and not selection.is_flipped(module):
                pieces = experts.pieces_from(
                    self.converted({key: experts.row_numbers(shape)}), shape
                )
            if pieces is None:
                return None
            found[attribute] = pieces
        return found

    def check_readable(self, quantization: dict[str, Any], fp8: list[str]) -> None:
        rehearse(_skeleton(type(self._skeleton), self._config), quantization, self.shapes, fp8)

    def lacking_layers(self) -> list[str]:
        owners = dict.fromkeys(key.rpartition(".")[0] for key in self.lacking)
        return [name for name in owners if type(self._skeleton.get_submodule(name)) is nn.Linear]

    def disk_names(self, name: str) -> list[str]:
        keys = []
        for key in self._own_keys.get(name, ()):
            if key in self.renamed:
                keys.append(self.renamed[key])
            else:
                keys += self.converted({part: self._saved[part] for part in self.batches[key]})
        if not keys:  # tied, or a container
            stand_in = {f"{name}.weight": torch.empty(0, device="meta")}
            keys += (
                self.converted(stand_in) if not self._conversions.batches(stand_in) else stand_in
            )
        return list(dict.fromkeys(key.rpartition(".")[0] for key in keys))

    def read_as(self, entry: str) -> set[str]:
        return self._conversions.read_as(entry)

    def write_configs(self, folder: Path, quantization: dict[str, Any]) -> None:
        if self._skeleton.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(self._skeleton, folder, config=self._config)
        self._config.save_pretrained(folder)
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        write_json(folder / CONFIG, config | {"quantization_config": quantization})
        if self._model.can_generate():
            generation = json.loads(self._model.generation_config.to_json_string())
            generation.pop("compile_config", None)
            write_json(folder / GENERATION_CONFIG, generation)


def _hides_activation(module: Any) -> bool:
    """transformers' FP8 experts look theirs up in the config, under these names."""
    config = getattr(module, "config", None)
    is_named = any(hasattr(config, name) for name in ("hidden_act", "hidden_activation"))
    return selection.expert_stacks(module) is not None and config is not None and not is_named


def _stock_classes(model: nn.Module) -> list[Any]:
    """`freeze` and `fully_shard` each put a class of their own in front."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [
        kind
        for kind in type(model).__mro__
        if issubclass(kind, nn.Module)
        and hasattr(kind, "config_class")
        and not (hasattr(kind, "_fp8_stock") or issubclass(kind, sharded))
    ]


def _config_of(model: Any, found: Survey) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        # What the model was loaded from, and how it is spread, say nothing about the export.
        for name in ("quantization_config", "distributed_config"):
            getattr(part, "__dict__", {}).pop(name, None)
    config.architectures = [_stock_classes(model)[0].__name__]
    config.dtype = found.dtype()
    return config


def _skeleton(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def _head_has_come_untied(skeleton: Any, entries: dict[str, Entry]) -> bool:
    # In an encoder-decoder the same setting does more than tie, and its readers look at the file.
    head = None if skeleton.config.is_encoder_decoder else skeleton.get_output_embeddings()
    weight = getattr(head, "weight", None)
    keys = [key for key, p in skeleton.named_parameters(remove_duplicate=False) if p is weight]
    return len({entries[key].first_key for key in keys if key in entries}) > 1
