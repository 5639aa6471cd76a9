defaults:
  - shared/settings@_here_
  - _self_

path: bundled:demo_voice
