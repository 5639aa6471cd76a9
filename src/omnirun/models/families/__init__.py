"""A folder for each family. Only the registry names them, and no module outside a folder imports it."""
