"""Opening a file that the config names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servetune.runtime.base.errors import BadInput

MAX_FILE_BYTES = 1 << 30


@contextmanager
def reading(path: Path, key: str) -> Iterator[None]:
    """Explains what goes wrong with the file at `key`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{key}: {path} is over {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
        yield
    except OSError as error:
        raise BadInput(f"{key}: {path} cannot be read ({error.strerror or error}). Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{key}: {path} is not UTF-8. Save it as UTF-8.") from None


def read_text(path: Path, key: str) -> str:
    with reading(path, key):
        return path.read_text(encoding="utf-8-sig")
