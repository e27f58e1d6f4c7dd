"""What every layer may use: the console, files, URLs and identities."""
