"""The regression gate, `pytest --against REF`. docs/experiments.md describes it.

In pytest's own process, `plugin` adds the options and `gate` applies the verdicts. `compare` reaches them by giving
turns to two `side` processes, one of which runs in a `checkout` of the ref. `worker` is what each side runs.
"""
