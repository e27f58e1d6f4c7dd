"""What is kept between runs: our own tables, beside Optuna's, in SQLite or PostgreSQL."""
