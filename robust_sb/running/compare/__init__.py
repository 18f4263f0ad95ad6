"""``robust-sb compare``: a recipe's validation set under each padding policy and batching."""
