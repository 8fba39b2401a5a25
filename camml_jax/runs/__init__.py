"""Runs described by settings: how each becomes a learner, and how it is stored."""
