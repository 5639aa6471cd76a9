mode: inductor
background: false
