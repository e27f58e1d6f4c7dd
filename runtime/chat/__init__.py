"""Chats, and the prompts that a model's template makes of them. Workloads and the server share this."""
