"""The drafters, by the name that a config gives them. No torch here."""

from dataclasses import dataclass

# Each name's module is a `DrafterModule`. mha and gqa are the bundled EAGLE3 heads.
DRAFTERS = {
    "mha": "servetune.runtime.drafts.eagle3",
    "gqa": "servetune.runtime.drafts.eagle3",
    "eagle3": "servetune.runtime.drafts.eagle3",
    "ngram": "servetune.runtime.drafts.ngram",
}


@dataclass(frozen=True)
class DraftSpec:
    name: str
    path: str | None = None  # a hub id or a folder
    layer_ids: tuple[int, ...] | None = None  # the target layers to read, if not the drafter's own choice
    revision: str | None = None  # of a hub id
    match_lengths: tuple[int, int] = (2, 8)  # the shortest and longest n-gram to look up
