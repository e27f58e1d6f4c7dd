"""How the processes of one machine send each other small messages."""

from typing import Any, Protocol


class Link(Protocol):
    """Carries small messages between processes, and raises if the other one is gone."""

    def send(self, message: Any, /) -> None: ...
    def poll(self) -> bool: ...
    def recv(self) -> Any: ...
