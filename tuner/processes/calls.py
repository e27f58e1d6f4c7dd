"""A typed call of a service's method, as a value that can be sent to another process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

_Parameters = ParamSpec("_Parameters")
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Call(Generic[_Answer]):
    service: str  # the name of the class that declares the method
    method: str
    arguments: tuple[object, ...]
    keywords: Mapping[str, object]

    def on(self, *services: object) -> _Answer:
        """Runs on the first that is of its class."""
        for service in services:
            if self.service in (kind.__name__ for kind in type(service).__mro__):
                return cast(_Answer, getattr(service, self.method)(*self.arguments, **self.keywords))
        raise LookupError(f"this worker offers no {self.service}")


def call_of(
    method: Callable[Concatenate[Any, _Parameters], _Answer],
    *arguments: _Parameters.args,
    **keywords: _Parameters.kwargs,
) -> Call[_Answer]:
    """As in `call_of(TextService.encode, model, "words")`."""
    service, name = method.__qualname__.split(".")[-2:]
    return Call(service, name, arguments, keywords)
