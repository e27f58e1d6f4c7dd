"""What is sent: prompts and traces, from the bundled data or from a user's file."""
