"""The config: its schema, what `auto` becomes, and the messages for what is not valid."""
