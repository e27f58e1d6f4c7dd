# Any OpenAI-compatible server at backend.url. It gives no acceptance counts.
name: openai
