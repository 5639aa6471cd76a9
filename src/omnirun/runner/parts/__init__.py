"""The seven parts that a user can replace, and the drafter. `protocols.py` says what each must do."""
