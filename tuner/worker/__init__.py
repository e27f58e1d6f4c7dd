"""The process that holds the device, and the tuner's end of it."""
