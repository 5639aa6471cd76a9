_target_: omnirun.parts.SlotRequestStore
