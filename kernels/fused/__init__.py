"""The small ops between a layer's GEMMs."""
