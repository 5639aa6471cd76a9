"""Runs any other decoder that transformers has: its own layers, on omnirun's attention, KV cache and matrix kernels.

model.py is the loader, modules.py gives the layers their weights, survey.py finds out whether they can be run in this
way, and backbone.py runs them. mixers.py replaces the modules that keep a recurrent state. All other code comes from
the installed transformers, and never from a checkpoint.
"""
