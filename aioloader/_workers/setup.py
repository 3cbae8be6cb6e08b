"""Installs the patches, once a process, and applies them to what a survey found."""

import itertools
import os
import threading
from types import FunctionType
from typing import Any

from aioloader._compat import compiler, libraries, main_thread, patching, worker_info
from aioloader._rng import contexts as rng_context
from aioloader._rng import (
    generators,
    global_draws,
    kept_generators,
    seed_sequences,
    single_draws,
    stream_draws,
    torch_draws,
)
from aioloader._rng import torchvision_draws as vision
from aioloader._util import seeds as _seeds
from aioloader._util.errors import warn
from aioloader._workers import parts
from aioloader._workers.observation import tracing
from aioloader._workers.survey import Place, Survey, generator_in

_ROUTING = (
    generators,
    global_draws,
    kept_generators,
    rng_context,
    seed_sequences,
    single_draws,
    stream_draws,
    torch_draws,
    vision,
)

_lock = threading.RLock()
_installed: set[str] = set()


def install(route_draws: bool) -> None:
    with _lock:
        if "workers" not in _installed:
            _installed.add("workers")
            worker_info.install()
            main_thread.install()
            for module in (*_ROUTING, _seeds, tracing, worker_info):
                compiler.exempt_module(module)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_after_fork)
        if route_draws and "draws" not in _installed:
            _installed.add("draws")
            global_draws.install()
            torch_draws.install()
        if route_draws:
            patching.rebind(["__main__"])


def adapt_libraries(survey: Survey) -> None:
    methods = (m for kind in survey.classes for m in vars(kind).values())
    names = {name for m in methods if isinstance(m, FunctionType) for name in m.__code__.co_names}
    with _lock:
        libraries.adapt(names)


def route_kept(name: str, root: Any, thorough: bool = False) -> Survey | None:
    """Route the generator objects and early-bound random functions that `root` holds.

    Return the survey of `root` if there were none, so that it still holds.
    """
    with _lock:
        survey = Survey(thorough=thorough, route=route_kept)
        survey.add(name, root)
        patching.rebind(survey.modules)
        if torch_draws.is_installed():
            vision.adapt(survey.modules)
        for place in survey.early_bound:
            _swap(place, patching.replacement_for(place.value))
        stand_ins: dict[int, Any] = {}
        salts: dict[tuple[str, str], str] = {}
        for place in survey.generators:
            generator = generator_in(place.value)
            if generator is generators.GLOBALS["torch"]:
                continue  # the kernels know it
            if id(generator) not in stand_ins:
                # Generators that were seeded alike, say for an image and its mask, stay alike.
                alike = place.owner, repr(generators.dump(generator))
                if alike not in salts:
                    numbered = (f"{name}/{place.owner}/{n}" for n in itertools.count())
                    salts[alike] = next(salt for salt in numbered if salt not in survey.salts)
                    survey.salts.add(salts[alike])
                stand_ins[id(generator)] = kept_generators.stand_in(generator, salts[alike])
            routed = stand_ins[id(generator)]
            bound = generator is not place.value
            _swap(place, getattr(routed, place.value.__name__) if bound else routed)
        return None if stand_ins or survey.early_bound else survey


def _swap(place: Place, value: Any) -> None:
    if parts.assign(place.holder, place.key, value):
        return
    outer = place.outer
    if outer is not None and isinstance(place.holder, tuple):
        # An earlier swap may have replaced this tuple already.
        holder = _current(outer)
        _swap(outer, parts.assemble(holder, {**parts.parts_of(holder), place.key: value}))
    else:
        warn(
            f"the random generator at {place.path} cannot be routed to the sample, so its draws "
            "are not reproducible. Keep it in an attribute, or draw from aioloader.rng()"
        )


def _current(place: Place) -> Any:
    holder = place.holder
    if place.outer is not None and isinstance(holder, tuple):
        holder = _current(place.outer)
    return parts.parts_of(holder)[place.key]


def _after_fork() -> None:
    """A process forked from a worker thread is not that worker."""
    global _lock
    _lock = threading.RLock()
    patching.after_fork()
    rng_context.RNG_CONTEXT.set(None)
    worker_info.IDENTITY.set(None)
