defaults:
  - parts@_here_
  - /runner/mtp_head@mtp_head: code_predictor
