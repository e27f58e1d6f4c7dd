"""What a run says when its keys leave a part of the file unused, or the traffic leaves a key unused."""

from collections.abc import Iterator, Sequence

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.files import TrafficFile
from servetune.tuner.traffic.sampling import KNOWN_SETTINGS
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.unused import listed, quoted


def on_the_file(workload: WorkloadConfig, file: TrafficFile) -> Iterator[Notice]:
    yield from file.notices
    if (names := file.columns_of("sampling")) and not workload.row_sampling:
        yield f"Not used, since workload.row_sampling is false: {listed(list(map(quoted, names)))}."
    if (names := file.columns_of("hashes")) and not workload.hash_ids:
        yield (
            f"{quoted(names[0])} is not used, so no prompts share a prefix. It is used with "
            "kv.prefix_cache=true or workload.hash_ids=true."
        )
    if (names := file.columns_of("session")) and not file.follows_sessions(workload.turns):
        text = f"{quoted(names[0])} is not used, so each row is sent by itself."
        advice = (
            "Set workload.turns=all to send each session as a conversation, or workload.turns=last not to."
        )
        is_meant = workload.turns or not file.has_sessions
        yield text if is_meant else RunWarning("sessions_unused", f"{text} {advice}")


def on_the_keys(
    workload: WorkloadConfig, conversations: Sequence[Conversation], file: TrafficFile | None
) -> Iterator[Notice]:
    turns = [turn for conversation in conversations for turn in conversation.turns]
    if own := [turn.settings for turn in turns if not turn.settings.keys().isdisjoint(KNOWN_SETTINGS)]:
        names = listed([quoted(name) for name in KNOWN_SETTINGS if any(name in each for each in own)])
        yield (
            f"{len(own):,} of {len(turns):,} requests have settings of their own, which win over the run's: "
            f"{names}. workload.row_sampling=false leaves them out."
        )
    for name, default in (("temperature", 0), ("top_p", 1), ("ignore_eos", False)):
        value = getattr(workload, name)
        if value != default and all(turn.settings.get(name, value) != value for turn in turns):
            yield _no_effect(name, "every request has its own. Add workload.row_sampling=false")
    later = (turn for conversation in conversations for turn in conversation.turns[1:])
    if workload.think_time_s and all(turn.think_s != workload.think_time_s for turn in later):
        yield _no_effect("think_time_s", "no later turn of a conversation lacks its own. See workload.turns")
    if workload.hash_block and not (file and file.columns_of("hashes")):
        yield _no_effect("hash_block", "the workload has no hash_ids")


def _no_effect(name: str, reason: str) -> RunWarning:
    return RunWarning("no_effect", f"workload.{name} has no effect, since {reason}.")
