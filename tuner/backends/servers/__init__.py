"""Other engines, over HTTP: starting one, sending it requests, and reading its counters."""
