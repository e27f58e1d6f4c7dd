"""An engine's spec, and the loop, step, graphs and sampling that it is built from."""
