# Your prompts, conversations or trace, at workload.path. docs/traffic.md has the formats.
name: file
