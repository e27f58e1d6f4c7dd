# SGLang: the server at backend.url, or else one that is started for each trial.
name: sglang
