"""Plans the output files, fills them in parallel and commits them."""
