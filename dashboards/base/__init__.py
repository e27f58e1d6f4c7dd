"""What a report is made of, whichever form it takes."""
