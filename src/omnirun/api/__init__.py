"""What `omnirun.load` builds and returns. It joins the engine with the narrator, `omni` and `scale`.

`assemble.py` and `stage.py` build an engine. A request starts at `engine.py`, and goes on to `call.py`.
"""
