# A context role and a generation role, each in its own process. `context` holds the first one's settings.
name: disaggregated
