"""What the plug-in adds to vLLM's loading: fusions, the log's line, and a key for weight caches."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.plugins import load_general_plugins

from dg_aot.compat.servers import vllm_between, vllm_prepared
from dg_aot.compat.servers.startup import Census
from dg_aot.compat.servers.vllm_experts import count_experts
from dg_aot.compat.servers.vllm_linear import count_linear
from dg_aot.version import __version__

_log = init_logger("vllm.dg_aot")  # vLLM shows only what is logged under its name
_is_loading = ContextVar("is_loading", default=False)  # one loader may call another
lines: list[str] = []
"""The log's line for each model. Settings that vLLM's cache of compiled graphs ignores, such as
sleep mode, change what dg_aot takes, and so the graphs."""


def _of_weight_cache(name: str) -> ModuleType | None:
    """Its package has moved, and early releases have none."""
    for package in "vllm.preload", "vllm.model_executor.model_loader.weight_cache":
        try:
            return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != package:
                raise
    return None


_protocol, _daemon = _of_weight_cache("protocol"), _of_weight_cache("daemon")
_run_daemon: Any = _daemon and _daemon._run_daemon


def register() -> None:
    _count_in(BaseModelLoader)
    BaseModelLoader.__init_subclass__ = classmethod(_count_in)  # other plug-ins' loaders
    if _protocol and _daemon:
        key = _protocol.WeightCacheKey
        key.from_model_config = classmethod(_keyed(key.from_model_config.__func__))
        vars(_daemon)["_run_daemon"] = run_daemon


def _count_in(loader: Any) -> None:
    """Several loaders never call the base class's `load_model`."""
    if "load_model" in vars(loader):
        loader.load_model = _counted(loader.load_model)
    for subclass in loader.__subclasses__():
        _count_in(subclass)


def _counted(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_model)
    def load_and_count(loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
        is_outermost, token = not _is_loading.get(), _is_loading.set(True)
        try:
            model = load_model(loader, vllm_config, *args, **kwargs)
        finally:
            _is_loading.reset(token)
        if is_outermost:
            lines.append(_settle(model, vllm_config))
            _log.info_once("%s", lines[-1], scope="global")
        return model

    return load_and_count


def _settle(model: Any, config: Any) -> str:
    """Returns the line for the log."""
    gates = vllm_between.fuse(model, config, census := Census("vLLM"))
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and layer not in gates:
            count_linear(census, name, layer)
        elif isinstance(layer, RoutedExperts):
            count_experts(census, name, layer)
    return census.finish()


def _keyed(make_key: Callable[..., Any]) -> Callable[..., Any]:
    """A cache holds weights as its kernels lay them out, which may be with up ahead of gate."""

    @functools.wraps(make_key)
    def make_our_key(*args: Any, **kwargs: Any) -> Any:
        key = make_key(*args, **kwargs)
        return dataclasses.replace(key, vllm_version=f"{key.vllm_version} dg_aot {__version__}")

    return make_our_key


def run_daemon(*args: Any, **kwargs: Any) -> Any:
    """vLLM spawns the daemons of its weight cache, and loads no plug-ins in them."""
    load_general_plugins()
    vllm_prepared.is_sharing_weights = True
    return _run_daemon(*args, **kwargs)
