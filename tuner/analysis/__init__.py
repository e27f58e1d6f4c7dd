"""From measurements to metrics, gains and gates."""
