# servetune's own runtime.
name: builtin
url: null
metrics_url: null
model: null
version: null
command: null
flags: null
