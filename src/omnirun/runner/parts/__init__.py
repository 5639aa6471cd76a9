"""The seven parts that a user can replace. `protocols.py` says what each must do."""
