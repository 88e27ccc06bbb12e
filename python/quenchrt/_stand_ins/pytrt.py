"""Importing this gives quenchrt.pytrt."""

from quenchrt._takeover import stand_in_unless_installed

stand_in_unless_installed("pytrt")
