"""Tuned CPU convolutions that keep SpeechBrain's channels-last layout.

Stock transposes to channels-first, where a depthwise kernel cannot use the CPU's vector units.
These functions give the same sums in another order, with nothing but torch's own operators.
"""
