# MT-Bench's 80 conversations, both turns.
name: mt_bench
path: null
requests: auto
