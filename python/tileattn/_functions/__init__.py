"""Traces mask and score functions. It is plain Python, which torch.compile can follow."""
