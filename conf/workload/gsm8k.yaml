# GSM8K's test questions, one chat turn each.
name: gsm8k
path: null
