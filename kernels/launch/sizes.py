"""Triton's helpers for a launch's sizes, remembered. Its own take microseconds, in each layer of a step."""

from functools import cache

import triton

cdiv = cache(triton.cdiv)
next_power_of_2 = cache(triton.next_power_of_2)
