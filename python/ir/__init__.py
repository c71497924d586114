"""A thin typed layer over the MLIR bindings, shared by every compiler stage."""
