"""Overlap slow reads on threads, and spread long work over processes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from cotrain.cache import SharedCache, setting, shared_cache

Item = TypeVar("Item")
Result = TypeVar("Result")

# Does what `map` does. The rank that sets up for all puts one here that uses worker processes.
current_map: ContextVar[Callable[..., Iterable[Any]]] = ContextVar("current_map", default=map)


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """`map` on threads. `Executor.map` would take every item at once, and keep every result."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(copy_context().run, function, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def spread(function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """`map` of portions of set-up's work. The results come in order, whichever process computed them."""
    yield from (current_map.get() if len(items) > 1 else map)(function, items)


def call_with_cache(context: tuple[Callable[[Item], Result], SharedCache | None], _: None, item: Item) -> Result:
    """A pool's job for `spread`: the function, under the recipe's shared cache."""
    function, cache = context
    with setting(shared_cache, cache):
        return function(item)
