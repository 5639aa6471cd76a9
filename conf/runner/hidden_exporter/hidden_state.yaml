_target_: omnirun.parts.HiddenStateExporter
dtype: float32
