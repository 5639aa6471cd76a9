defaults:
  - parts@_here_
  - _self_

mtp_head:
  _target_: omnirun.parts.CodePredictorHead
  greedy_below: 1.0e-5
