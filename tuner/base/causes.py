"""What lies behind an error. Libraries wrap one in another, and cleaning up after one may raise more."""

from collections.abc import Iterator


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each earlier one during which it was raised."""
    while error is not None:
        yield error
        error = error.__context__
