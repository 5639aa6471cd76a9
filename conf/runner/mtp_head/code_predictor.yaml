_target_: omnirun.parts.CodePredictorHead
greedy_below: 1.0e-5
