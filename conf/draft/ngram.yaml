# Drafts from the request's own tokens. It needs no head, and suits any model.
name: ngram
path: null
layer_ids: null
