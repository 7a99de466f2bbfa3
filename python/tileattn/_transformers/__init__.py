"""What transformers calls once `tileattn.transformers.register` has run."""
