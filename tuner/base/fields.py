"""Kinds of value that a config holds. Each description is what an error message asks for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from servetune.tuner.base.files import absolute
from servetune.tuner.base.urls import redacted


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


def whole(low: int, high: int) -> Any:
    return Field(strict=True, ge=low, le=high, description=f"a whole number from {low} to {high}")


def number(description: str, **bounds: Any) -> Any:
    return Field(strict=True, allow_inf_nan=False, description=description, **bounds)


def ascending(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(sizes)))


def _folder_or_hub_id(path: str) -> str:
    folder = absolute(Path(path))
    return str(folder) if folder.is_dir() else path


Flag = Annotated[bool, Field(strict=True, description="true or false")]
AbsolutePath = Annotated[Path, AfterValidator(absolute)]
FolderOrHubId = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_hub_id)]
Share = Annotated[float | None, number("a number from 0 to 1, or null", ge=0, le=1)]
Limit = Annotated[float | None, number("a number above 0, or null", gt=0)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
# The config holds a URL without its credentials, so nothing that stores a config can leak them.
Url = Annotated[str, AfterValidator(redacted)]
Release = Annotated[
    str | None,
    Field(
        pattern=r"^\d+\.\d+[\w.+]*$",
        description="a release such as '0.30.0' (in a file, with the quotes), or null",
    ),
]
Seconds = Annotated[float, number("seconds above 0, up to 1e6", gt=0, le=1e6)]
