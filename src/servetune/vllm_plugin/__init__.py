"""servetune inside vLLM. docs/kernel.md and docs/engine-tuning.md are the manual."""
