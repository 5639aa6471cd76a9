# This preset changes none of the defaults.
