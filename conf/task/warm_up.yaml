name: warm_up
