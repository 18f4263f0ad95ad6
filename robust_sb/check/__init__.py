"""Finding trouble before epoch 1: ``robust-sb check``, preflight and the minimum length."""
