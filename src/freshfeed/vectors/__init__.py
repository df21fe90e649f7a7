"""Items as vectors, and the search among them: arrays in, arrays out."""
