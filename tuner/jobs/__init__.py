"""Starting a job, running and resuming its trials, judging them, and filling its folder."""
