# TensorRT-LLM: the server at backend.url, or else one that servetune starts.
name: trtllm
