"""MLflow, and the outbox that keeps runs until it has them."""
