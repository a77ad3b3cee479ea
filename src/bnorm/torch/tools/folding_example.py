"""Finding in a real run which norms are the only readers of the layer before them, for `fold`."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bnorm.torch import compat
from bnorm.torch.nn.recognition import is_norm
from bnorm.torch.tools.examples import tensors_in
from bnorm.torch.tools.folding_weights import channels_of

_PRODUCTS = [getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in "123"]
_PRODUCTS.append(F.linear)
# These functions tell nothing of a tensor's values. The last stands for attributes such as `shape`.
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"}
_METADATA |= {"__len__", "__get__"}
# Where one of these returns the very tensor that it was given, it has done nothing.
_PASSING = {"contiguous", "flatten", "to", "float", "double", "type_as"}
_PASSING |= {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}

READ_ELSEWHERE = "its input is not always, and only for it, that of one convolution or linear layer"
USED_ALONE = "the layer before it is also used without it"
_TENSORS_USED = "other code uses its tensors, or those of the layer before it"


@dataclass
class _Product:
    """What one call of a layer has computed from its weight and bias."""

    layer: nn.Module
    tensor: "weakref.ref[Tensor]"
    rank: int
    reader: nn.Module | None = None


class Watch(TorchFunctionMode):
    """Sees every operation of a run, and notes who uses the tensors of its layers and norms."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._layers: list[Any] = [*filter(_is_plain_layer, model.modules())]
        self._norms = [*filter(is_norm, model.modules())]
        self._owners: dict[int, nn.Module] = {}
        self._running: list[nn.Module] = []
        self._products: list[_Product] = []
        self._by_tensor: dict[int, _Product] = {}
        self._inputs: dict[nn.Module, list[_Product | None]] = defaultdict(list)
        self._spoiled: dict[nn.Module, str] = {}
        """The layers and norms that must not be folded, each with the reason."""

    def _product_in(self, t: Any) -> _Product | None:
        product = self._by_tensor.get(id(t))
        return product if product is not None and product.tensor() is t else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _METADATA and not isinstance(result, Tensor):
            return result
        module: Any = self._running[-1] if self._running else None
        weight, bias = (*args, None, None, None)[1:3]
        is_in_layer = isinstance(module, compat.FOLDABLE_LAYERS)
        is_product = (
            func in _PRODUCTS
            and is_in_layer
            and kwargs.get("weight", weight) is module.weight
            and kwargs.get("bias", bias) is module.bias
        )
        for t in tensors_in((args, kwargs)):
            product, owner = self._product_in(t), self._owners.get(id(t))
            is_passed = name in _PASSING and result is t
            if product and not is_passed and (module is None or product.reader is not module):
                self._spoiled[product.layer] = READ_ELSEWHERE
            is_own_use = owner is module and (is_product or not is_in_layer)
            if owner is not None and not (is_own_use or is_passed):
                self._spoiled[owner] = _TENSORS_USED
        if is_product:
            self._by_tensor[id(result)] = _Product(module, weakref.ref(result), result.dim())
            self._products.append(self._by_tensor[id(result)])
        return result

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(module)
        if not isinstance(module, compat.FOLDABLE_LAYERS):
            given = [*tensors_in((args, kwargs))]
            product = self._product_in(given[0]) if len(given) == 1 else None
            self._inputs[module].append(product)
            if product is not None and product.reader not in (None, module):
                self._spoiled[product.layer] = READ_ELSEWHERE
            elif product is not None:
                product.reader = module

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the model inside the block.

        The model's result has to outlive the block, so that a layer's output within it is noticed.
        """
        with ExitStack() as undo:
            for layer in self._layers:
                # A zero bias shows whether the layer's code would use the one that folding gives.
                if layer.bias is None:
                    layer.bias = nn.Parameter(layer.weight.new_zeros(channels_of(layer)))
                    undo.callback(setattr, layer, "bias", None)
            for module in (*self._layers, *self._norms):
                own = (*module.parameters(False), *module.buffers(False))
                self._owners |= {id(t): module for t in own}
                undo.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield
        gc.collect()
        for product in self._products:
            if product.reader is None:
                self._spoiled[product.layer] = USED_ALONE
            elif product.tensor() is not None:
                self._spoiled[product.layer] = READ_ELSEWHERE

    def layer_before(self, norm: nn.Module) -> tuple[nn.Module, set[int]] | str:
        """Return the layer that only this norm reads and its output ranks, or why it has none."""
        if not (products := self._inputs[norm]):
            return "the example does not call it"
        layer, *others = {None if product is None else product.layer for product in products}
        if layer is None or others:
            return READ_ELSEWHERE
        own = [product for product in self._products if product.layer is layer]
        why = self._spoiled.get(layer) or self._spoiled.get(norm)
        if why or any(product.reader is not norm for product in own):
            return why or USED_ALONE
        return layer, {product.rank for product in own}


def _is_plain_layer(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    return is_plain and isinstance(module, compat.FOLDABLE_LAYERS)
