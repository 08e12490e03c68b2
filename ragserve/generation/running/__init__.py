"""Carries out a pass on a device."""
