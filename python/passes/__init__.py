"""Passes that form dispatch regions and decide how each contraction's operands are laid out."""
