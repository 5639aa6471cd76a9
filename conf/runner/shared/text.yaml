defaults:
  - parts@_here_
  - _self_
  - /runner/drafter@drafter: ngram

mtp_head: null
