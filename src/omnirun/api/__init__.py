"""What `omnirun.load` builds and returns. It joins the engine with the narrator, `omni` and `scale`."""
