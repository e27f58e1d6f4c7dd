# `servetune serve`: the server at backend.url, or else one that servetune starts.
name: servetune
