"""The search over serving knobs, and the contest that confirms its winner."""
