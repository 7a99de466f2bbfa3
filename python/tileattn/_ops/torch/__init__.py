"""Autograd, autocast and operators for PyTorch. Nothing here is imported unless torch is."""
