# JSON Lines at workload.path: {"prompt": "..."} or {"prompt_token_ids": [...]} on each line.
name: file
