"""Devices that speak real bytes, for trying the real drivers without hardware."""
