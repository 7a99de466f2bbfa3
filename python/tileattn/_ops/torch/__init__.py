"""Autograd, autocast and operators for PyTorch. It is imported only after torch has been."""
