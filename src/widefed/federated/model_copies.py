"""Moved."""

from widefed.engine.model_copies import model_with as model_with
