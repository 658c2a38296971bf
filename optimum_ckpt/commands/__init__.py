"""The optimum-cli commands: parse, call the API, print. Importing them loads nothing heavy."""
