"""OpenAI's HTTP interface to an engine. `engine_loop` runs in its process, and `front` in another."""
