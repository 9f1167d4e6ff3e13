"""Other services' APIs: their types, and pure converters to and from LMSP."""
