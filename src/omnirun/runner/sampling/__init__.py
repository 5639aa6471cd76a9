"""Goes from a step's logits to its tokens, around the sampler and the MTP head."""
