"""Faster ways to stock's sums, in another order and with nothing but torch's own operators."""
