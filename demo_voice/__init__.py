"""The recipe of the bundled demo voice. README.md gives the steps."""
