_target_: omnirun.parts.NGramDrafter
max_tokens: 0  # off
min_match: 2
max_match: 4
