"""Whether a model's answer is the known one, and how much a share of right answers says."""

import math
from collections.abc import Sequence
from decimal import Decimal

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.traffic.evals import Eval
from servetune.tuner.traffic.scorers import check_for, last_number
from servetune.tuner.trials.measurement import Answer, RequestRecord

Z_95 = 1.959964
_MOST_CUT_OFF = 0.1


def matches_gsm8k(text: str, answer: str) -> bool:
    """Whether the last number in `text` is the answer."""
    return last_number(text) == Decimal(answer.replace(",", ""))


def marked(
    own_eval: Eval, records: Sequence[RequestRecord], texts: Sequence[str]
) -> tuple[tuple[Answer, ...], list[Notice]]:
    answers, cut_off = [], 0
    for conversation, right, record, text in zip(
        own_eval.conversations, own_eval.answers, records, texts, strict=True
    ):
        stops = conversation.turns[0].settings.get("stop", ())
        reply = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        answers.append(Answer(check_for(own_eval.scorer, right)(reply), reply))
        cut_off += not answers[-1].correct and record.output_length >= conversation.opening.max_tokens
    warning = RunWarning(
        "eval_cut_off",
        f"{cut_off} of the eval's {len(answers)} replies are wrong and end at their cap, so they may be "
        "unfinished. Raise probes.eval_max_tokens.",
    )
    return tuple(answers), [warning] if cut_off > _MOST_CUT_OFF * len(answers) else []


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% one. It holds near 0 and 1 too."""
    spread = Z_95**2 / count
    middle, margin = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max((middle - margin) / (1 + spread), 0.0), min((middle + margin) / (1 + spread), 1.0)
