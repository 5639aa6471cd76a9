defaults:
  - parts@_here_
  - _self_
  - /runner/drafter@drafter: auto

mtp_head: null
