defaults:
  - shared/settings@_here_
  - _self_

path: null  # the thinker's own talker if it has one, and otherwise the bundled voice
