"""The prefix cache of mock_engine.py. It has room for everything, and keeps whole blocks."""

_COUNTERS = {
    "vllm": ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
    "sglang": ("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
    "trtllm": ("trtllm_prompt_cached_tokens_total", "trtllm_prompt_tokens_total"),
}


class MockCache:
    def __init__(self, block):
        self.block, self.prefixes, self.cached, self.asked = block, set(), 0, 0

    def look_up(self, prompt, salt):
        """The tokens that it has. The last one is always computed, as in the engines."""
        ends = range(self.block, len(prompt) + 1, self.block)
        keys = {end: (salt, *prompt[:end]) for end in ends}
        cached = max((end for end in ends if end < len(prompt) and keys[end] in self.prefixes), default=0)
        self.prefixes.update(keys.values())
        self.cached, self.asked = self.cached + cached, self.asked + len(prompt)
        return cached

    def series(self, engine):
        return dict(zip(_COUNTERS[engine], (self.cached, self.asked), strict=True))
