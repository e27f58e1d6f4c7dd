"""`tune` on an engine that servetune starts: every trial runs there, on as few starts as it can."""
