"""Turns a step's logits into tokens: the code that runs before and after the sampler and the MTP head."""
