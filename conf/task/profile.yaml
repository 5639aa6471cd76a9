name: profile
