"""Scripts for those who work on omnirun. They are not part of the package."""
