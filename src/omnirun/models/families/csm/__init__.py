"""Sesame's CSM: a Llama backbone, a depth decoder as its MTP head, and the Mimi codec."""
