# servetune's own runtime.
name: builtin
url: null
metrics_url: null
model: null
version: null
command: null
flags: null
args: null
env: null
base: auto
client_processes: null
