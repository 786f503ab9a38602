"""Removing the wrappers of `torch.compile`, weight averaging and data parallelism from a model."""

import sys
from types import MethodType
from typing import TypeVar, cast

from torch import nn
from torch.optim.swa_utils import AveragedModel

Module = TypeVar("Module", bound=nn.Module)

_WRAPPERS = AveragedModel, nn.DataParallel, nn.parallel.DistributedDataParallel


def unwrap(model: nn.Module) -> nn.Module:
    while True:
        if "_orig_mod" in model._modules and "torch._dynamo" in sys.modules:
            model = model.get_submodule("_orig_mod")
        elif type(model) in _WRAPPERS:
            model = model.get_submodule("module")
        else:
            return model


def stand_in(model: Module, copies: dict[int, nn.Module] | None = None) -> Module:
    """Return a shallow copy that shares the weights, unwrapped and in evaluation mode.

    Running it leaves the model's own attributes alone, and costs far less than a deep copy.
    """
    copies = {} if copies is None else copies
    module = unwrap(model)
    if id(module) not in copies:
        new = copies[id(module)] = object.__new__(type(module))
        own = vars(new)
        own.update(vars(module), training=False, _compiled_call_impl=None)
        own["_buffers"], own["_parameters"] = module._buffers.copy(), module._parameters.copy()
        own["_modules"] = {
            name: None if child is None else stand_in(child, copies)
            for name, child in module._modules.items()
        }
        for name, value in own.items():
            if type(value) is MethodType and value.__self__ is module:
                own[name] = MethodType(value.__func__, new)
            elif type(value) is list:  # of submodules, or a log that `forward` adds to
                own[name] = [copies.get(id(item), item) for item in value]
    return cast(Module, copies[id(module)])
