"""What becomes of each weight of a checkpoint, decided from its headers before any is read."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from transformer_fp8._convert import adoption, selection
from transformer_fp8._convert.integration import Published
from transformer_fp8._integrations.checkpoints import routes, scales
from transformer_fp8._integrations.checkpoints.files import Files
from transformer_fp8._integrations.checkpoints.routes import Route
from transformer_fp8._weights import encoding
from transformer_fp8.recipe import Recipe

FP8 = torch.float8_e4m3fn


class Plan:
    """Made for a model on the meta device. Names are those of the model's parameters.

    Published bytes that are at most renamed load as they are. Everything else that ends in FP8, or
    began in it, passes through `rewritten`. Either way a layer holds float8 until it is adopted.
    """

    def __init__(
        self, model: Any, files: Files, conversions: list[Any], recipe: Recipe | None
    ) -> None:
        self._model, self._files, self._recipe = model, files, recipe
        self._places = {name: t.to("meta") for name, t in routes.places(model).items()}
        self._buffers = {name for name, _ in model.named_buffers()}
        self._freezable = _freezable(model)
        self._routes = routes.routes(model, files.entries, conversions)
        self._scale_keys: dict[str, str] = {}  # by the key of the bytes
        self._scales: dict[str, tuple[str, Tensor]] = {}  # by name, with a key for errors
        self._loaded_as_is: set[str] = set()
        self.rewrites: set[str] = set()  # the first names of routes
        self.in_fp8: set[str] = set()
        self.widened: list[str] = []
        self.origins: dict[str, tuple[str, str, torch.dtype]] = {}

        taken = {key for route in self._routes.values() for key in route.sources}
        for route in self._routes.values():
            self._find_scales(route, taken)
        targets = {first: self._checked_targets(route) for first, route in self._routes.items()}
        for first, route in self._routes.items():
            if any(key in self._scale_keys for key in route.sources):
                self._plan_published(route, targets[first])
        if not self.is_published:
            for first, names in targets.items():
                if self._freezable.keys() & names:
                    self.rewrites.add(first)
            self.rewrites |= self._freezable.keys()  # a pickled checkpoint has no routes
            self.in_fp8 = set(self._freezable)

    @property
    def is_published(self) -> bool:
        """Whether the checkpoint is in FP8."""
        return bool(self._scale_keys)

    def _find_scales(self, route: Route, taken: set[str]) -> None:
        place = self._places[route.target]
        if not place.is_floating_point() or place.itemsize == 1:
            return  # the model itself expects bytes or integers
        for key in route.sources:
            entry = self._files.entries[key]
            if route.target in self._buffers and entry.dtype in ("I8", "U8"):
                continue  # a mask
            if (scale_key := self._files.scale_key(key, taken)) is not None:
                scale = self._files.read(scale_key)
                scales.check(scale, entry.shape, scale_key, self._is_flipped(route))
                self._scale_keys[key] = scale_key

    def _checked_targets(self, route: Route) -> list[str]:
        entries = self._files.entries
        if route.computing_step() is not None:
            return [route.target]
        try:
            loaded = route.follow(
                self._model, lambda key: torch.empty(entries[key].shape, device="meta")
            )
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise ValueError(
                f"'{route.target}' cannot be put together from the {len(route.sources)} tensors "
                f"that begin with '{route.first_key}', so one is missing or damaged: {error}"
            ) from error
        for name, tensor in loaded.items():
            self.check_shape(name, tensor)
        return list(loaded)

    def _is_flipped(self, route: Route) -> bool:
        layer = self._freezable.get(route.target)
        return route.converter is None and layer is not None and selection.is_flipped(layer)

    def check_shape(self, name: str, tensor: Tensor) -> None:
        """Some releases of transformers check no shape when there is a quantizer."""
        if name in self._places and tensor.shape != (shape := self._places[name].shape):
            raise ValueError(
                f"'{name}' has shape {tuple(tensor.shape)} in the checkpoint, but the config "
                f"gives it {tuple(shape)}"
            )

    def _plan_published(self, route: Route, names: list[str]) -> None:
        key = route.first_key
        if (step := route.computing_step()) is not None:
            raise NotImplementedError(
                f"'{key}' is in FP8, and transformers loads it through {step}, which is not "
                "implemented for FP8 bytes"
            )
        self.in_fp8 |= self._freezable.keys() & names
        is_matrix = route.target in self._freezable and self._places[route.target].dim() == 2
        if route.converter is not None or not is_matrix:
            self.rewrites.add(route.target)
            return
        layer, scale = self._freezable[route.target], self._files.read(self._scale_keys[key])
        adoption.check_recipe(layer, key, scale, self._recipe)
        self._scales[route.target] = key, scale.clone()
        self._loaded_as_is.add(route.target)
        layer.weight = nn.Parameter(layer.weight.to(FP8))

    def rewritten(self, first: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """One route's tensors, as transformers has read them, in the form that is kept."""
        if not self.is_published:
            return {name: self._rounded(name, tensor) for name, tensor in tensors.items()}
        # The model's dtype holds any E4M3 value, so these are still the published bytes.
        route = self._routes[first]
        if (scale := self._stacked_scales(route)) is not None:
            self._scales[first] = route.first_key, scale
            return {first: tensors[first].to(FP8).contiguous()}
        each = route.follow(self._model, self._spread_scale)
        return {name: self._scaled(route, name, tensors[name], each[name]) for name in tensors}

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._freezable:
            return tensor
        spec = encoding.spec_for(tensor.dim() > 2, self._recipe)
        codes, scale_inv = encoding.encode(
            [tensor], spec, selection.is_flipped(self._freezable[name])
        )
        self._scales[name] = name, scale_inv
        route = self._routes.get(name)
        if route is not None and route.converter is None and tensor.dim() == 2:
            file = self._files.entries[route.first_key].file
            self.origins[name] = file, route.first_key, tensor.dtype
        return codes.view(FP8)

    def _stacked_scales(self, route: Route) -> Tensor | None:
        """Experts' scales, stacked like their bytes. One for each element would fill memory."""
        place, entries = self._places[route.target], self._files.entries
        if route.target not in self._freezable or place.dim() == 2 or not route.only_stacks():
            return None
        grids = {}
        for key in self._scale_keys.keys() & route.sources:
            scale = self._files.read(self._scale_keys[key])
            if (grid := scales.expert_grid(scale, entries[key].shape, route.joins())) is not None:
                grids[key] = grid
        if len(grids) < len(route.sources) or len({grid.shape for grid in grids.values()}) > 1:
            return None
        stacked = route.follow(self._model, grids.__getitem__)[route.target]
        flipped = selection.is_flipped(self._freezable[route.target])
        return stacked.contiguous() if scales.fit_experts(stacked, place.shape, flipped) else None

    def _spread_scale(self, key: str) -> Tensor:
        shape = self._files.entries[key].shape
        if (scale_key := self._scale_keys.get(key)) is None:
            return torch.ones(shape, device="cpu")
        return scales.spread(self._files.read(scale_key), shape, scale_key)

    def _scaled(self, route: Route, name: str, unscaled: Tensor, each: Tensor) -> Tensor:
        key = route.first_key
        if name in self._freezable and self._scale_keys.keys() >= route.sources.keys():
            published = self._files.read(self._scale_keys[key])
            if each.dim() > 2:
                flipped = selection.is_flipped(self._freezable[name])
                scale = scales.gathered_for_experts(each, flipped)
            else:
                scale = scales.gathered(each, published, self._files.entries[key].shape)
            if scale is not None:
                self._scales[name] = key, scale
                return unscaled.to(FP8).contiguous()
        self.widened.append(name)
        dtype = torch.promote_types(unscaled.dtype, self._places[name].dtype)
        return (each.to(unscaled.device) * unscaled).to(dtype)

    def published(self) -> list[Published]:
        """After loading."""
        found = []
        for name, (key, scale) in self._scales.items():
            layer, attribute = self._freezable[name], name.rpartition(".")[2]
            weight = getattr(layer, attribute)
            # Bytes that merely map their file would change with it, and may be misaligned.
            if name in self._loaded_as_is and weight.is_cpu:
                weight.data = weight.data.clone()
            dtype = self._places[name].dtype
            data, scale = weight.data.to(FP8), scale.to(weight.device)
            found.append(Published(layer, key, data, scale, dtype, attribute))
        return found


def _freezable(model: Any) -> dict[str, Any]:
    """The layers that `freeze` would take, by the names of their weights."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    owners = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    paths = {id(module): path for path, module in model.named_modules()}
    layers: dict[str, Any] = {
        f"{paths[id(layer)]}.{attribute}": layer
        for _, layer, reason in selection.linear_layers(model)
        if reason is None
        for attribute in selection.weight_names(layer)
    }
    return {
        name: layer
        for name, layer in layers.items()
        if name not in tied and owners[id(model.get_parameter(name))] == 1
    }
