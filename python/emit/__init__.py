"""Turns an artifact into files for use without Python."""

from kpad.emit.listing import assembly

__all__ = ["assembly"]
