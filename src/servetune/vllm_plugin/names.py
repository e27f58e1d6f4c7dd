"""What the plugin and the tuner both go by."""

GEMM_VARIABLE = "SERVETUNE_VLLM_GEMM"
TILES_VARIABLE = "SERVETUNE_VLLM_TILES"
# The tuner sets these two, and only for a process that it starts.
SECRET_VARIABLE = "SERVETUNE_VLLM_LIVE_SECRET"
QUESTIONS_VARIABLE = "SERVETUNE_VLLM_QUESTIONS"

LIVE_PATH, SECRET_HEADER = "/v1/servetune/limits", "x-servetune-secret"
# These start a line of vLLM's output.
ANSWER_MARK, GEMM_MARK = "servetune answers: ", "servetune's MXFP8 GEMM is in use"


def is_on(value: object) -> bool:
    word = "" if value is None else str(value).strip().lower()
    if word not in ("1", "true", "0", "false", ""):
        raise ValueError(f"{GEMM_VARIABLE} is {value!r}. Set it to 1 or 0.")
    return word in ("1", "true")
