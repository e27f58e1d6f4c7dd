"""The roles of disaggregated serving. The aggregated arm is the engine by itself."""
