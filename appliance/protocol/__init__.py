"""The types that LMSP puts on the wire. Every other package may import these."""
