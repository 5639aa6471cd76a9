_target_: omnirun.parts.GumbelSampler
greedy_below: 1.0e-5
