"""A thinker whose answer a talker speaks as it is written."""
