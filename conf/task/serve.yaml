name: serve
