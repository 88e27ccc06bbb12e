"""Importing this gives quenchrt.tensorrt."""

from quenchrt._takeover import stand_in_unless_installed

stand_in_unless_installed("tensorrt")
