# vLLM: the server at backend.url, or else one that is started for each trial.
name: vllm
