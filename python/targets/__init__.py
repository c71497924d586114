"""Descriptions of hardware. Imports no compiler."""

from kpad.targets.catalog import find_target
from kpad.targets.description import Target, VectorUnit
from kpad.targets.host import host_architecture, host_cpu_features

__all__ = ["Target", "VectorUnit", "find_target", "host_architecture", "host_cpu_features"]
