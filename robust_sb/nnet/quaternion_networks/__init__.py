"""Quaternion-valued layers."""
