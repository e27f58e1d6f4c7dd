name: aggregated
