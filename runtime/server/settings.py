from dataclasses import dataclass, field

KEY_VARIABLE = "SERVETUNE_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    names: tuple[str, ...]  # that clients may give the model; the first is listed
    root: str  # the model's hub id or folder
    context: int  # the longest request, prompt and output together
    draft_length: int
    most_sequences: int  # running and waiting together
    max_body_bytes: int
    drain_s: float
    stall_s: float  # an engine that has work and is silent for this long counts as dead
    key: str | None = field(default=None, repr=False)
