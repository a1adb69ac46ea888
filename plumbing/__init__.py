"""Optional parts. train.py imports one only when its job comes up, so a fork may delete any of them."""
