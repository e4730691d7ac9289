"""Composer algorithms: what changes a step."""
