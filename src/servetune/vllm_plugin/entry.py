"""vLLM calls `register` in each of its processes. That does nothing unless a variable of ours is set."""

import os

from servetune.vllm_plugin.names import (
    GEMM_VARIABLE,
    QUESTIONS_VARIABLE,
    SECRET_VARIABLE,
    TILES_VARIABLE,
    is_on,
)


def register() -> None:
    if os.environ.pop(QUESTIONS_VARIABLE, None):  # the processes that it starts must not answer too
        from servetune.vllm_plugin.arguments import answer_questions

        answer_questions()
    if secret := os.environ.get(SECRET_VARIABLE):
        from servetune.vllm_plugin import limits, route

        limits.install()
        route.install(secret)
    if is_on(os.environ.get(GEMM_VARIABLE)):
        from servetune.vllm_plugin import gemm

        gemm.install(os.environ.get(TILES_VARIABLE) or "shipped")
