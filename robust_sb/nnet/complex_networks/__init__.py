"""Complex-valued layers."""
