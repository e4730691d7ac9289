"""Composer callbacks: what happens around a step."""
