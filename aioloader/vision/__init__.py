"""torchvision's usual steps, made faster. It needs the `vision` extra."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch.utils.data import DataLoader, Dataset

try:
    from aioloader.vision import _copying, _transform
except ModuleNotFoundError as error:
    if str(error.name).partition(".")[0] not in ("torchvision", "PIL"):
        raise
    raise ModuleNotFoundError(
        "aioloader.vision needs torchvision and Pillow; install aioloader with its [vision] extra",
        name=error.name,
    ) from error

__all__ = ["fast"]

_D = TypeVar("_D", bound=Dataset[Any])


@overload
def fast(x: _D) -> _D: ...
@overload
def fast(x: Callable[..., Any]) -> Callable[..., Any]: ...
def fast(x: Any) -> Any:
    """Return a faster equivalent of a torchvision `Compose`, or of a dataset that holds one.

    Under the same seed it makes the same crops, flips, labels, shapes and dtypes, and pixels differ
    only by rounding. A step or file that it does not know runs as before.

    Args:
        x: A v1 or v2 `Compose`, whose equivalent also takes encoded bytes or `(bytes, label)`; or a
            dataset such as `ImageFolder`, `CIFAR10` or a `Subset` of those. It is not changed.
    """
    if _transform.is_transform(x):
        return _transform.accelerate(x)
    if _copying.is_dataset(x) and (twin := _copying.accelerate(x)) is not None:
        return twin
    if _copying.is_dataset(x):
        raise TypeError(
            f"this {type(x).__name__} holds no torchvision Compose that fast() can reach. Wrap its "
            "Compose yourself, as fast(compose), or if it yields encoded images, pass "
            "transform=fast(compose) to the loader"
        )
    if isinstance(x, DataLoader):
        raise TypeError("fast() takes no loader; make the loader from fast(dataset)")
    raise TypeError(
        f"fast() takes a torchvision Compose or a dataset that holds one, not {x!r:.80}; "
        "put the steps in a plain Compose, and give it one dataset at a time"
    )
