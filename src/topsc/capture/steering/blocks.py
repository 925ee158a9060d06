"""Finds a model's repeated blocks, by its structure alone."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator

from torch import nn
from torch.nn.parameter import is_lazy

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

DEEP = 4
"""From this many equal blocks on, tracing one for all saves more time than fusing across their ends is worth."""


def blocks(module: nn.Module, may_part: bool = True) -> Iterator[tuple[nn.Module, bool]]:
    """Each module that stands in a container with others of its class, and whether to capture it apart.

    All the modules of a deep stack are captured apart, since nothing traces the container that calls them. The blocks
    within them are not.
    """
    children = list(module.children())
    kinds: Counter[type] = Counter()
    if isinstance(module, _CONTAINERS):
        kinds.update(type(child) for child in children if _is_block(child))
    repeated = [child for child in children if kinds[type(child)] > 1]
    # Dynamo fills lazy weights as it traces, and then winds the generator back: blocks apart would all get the same.
    made = [child for child in repeated if not any(map(is_lazy, child.parameters()))]
    equal = max(Counter(map(_outline, made)).values(), default=0)
    is_deep = may_part and equal >= DEEP and 2 * len(repeated) > len(children)
    for child in children:
        if kinds[type(child)] > 1 or (is_deep and _is_callable(child)):
            yield child, is_deep
        yield from blocks(child, may_part and not is_deep)


def _is_callable(module: nn.Module) -> bool:
    """By a plain method, which TorchScript's `forward` and a static one are not."""
    forward = inspect.getattr_static(type(module), "forward")
    return inspect.isfunction(forward) and forward is not nn.Module.forward


def _is_block(module: nn.Module) -> bool:
    return _is_callable(module) and any(True for _ in module.children())


def _outline(module: nn.Module) -> Hashable:
    """Blocks that agree in this most likely share a graph. Dynamo's guards have the last word."""
    return type(module), *((name, weight.shape) for name, weight in module.named_parameters())
